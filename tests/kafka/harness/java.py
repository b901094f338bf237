"""Kafka's jars, from Maven Central, and how to run a class of theirs."""

import functools
import subprocess
from pathlib import Path

from .builds import CASES, built

COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:2.8:copy-dependencies"
# These programs live for seconds, which is too short for the optimising compiler to pay for itself.
QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]


@functools.cache
def jars(project: str = "kafka") -> Path:
    """The folder with all that `java/PROJECT/pom.xml` depends on."""
    pom = CASES / "java" / project / "pom.xml"

    def fetch(folder: Path) -> None:
        command = ["mvn", "--quiet", "--batch-mode", "--file", str(pom), COPY_JARS, f"-DoutputDirectory={folder}"]
        subprocess.run(command, check=True)

    return built(f"jars-{project}", [pom], fetch)


def command(main_class: str, *args: object, log_level: str = "warn") -> list[str]:
    logging = [f"-Dorg.slf4j.simpleLogger.{it}" for it in (f"defaultLogLevel={log_level}", "showDateTime=true")]
    return ["java", *QUICK_START, "-Xmx1g", *logging, "-cp", f"{jars()}/*", main_class, *map(str, args)]


def write_properties(path: Path, properties: dict[str, object]) -> Path:
    """The values may hold no line breaks."""
    lines = (f"{name}={value}\n".replace("\\", "\\\\") for name, value in properties.items())
    path.write_text("".join(lines), encoding="latin-1")
    return path
