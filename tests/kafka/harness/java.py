"""Kafka's jars, from Maven Central, and how to run a class of theirs."""

import functools
import shutil
import socket
import subprocess
import zipfile
from pathlib import Path

from .builds import CASES, built

COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:2.8:copy-dependencies"
# These programs live for seconds, which is too short for the optimising compiler to pay for itself.
QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
ARCHIVED_JARS = ["kafka-clients-*", "kafka-tools-*", "argparse4j-*"]


@functools.cache
def jars(project: str = "kafka") -> Path:
    """The folder with all that `java/PROJECT/pom.xml` depends on."""
    pom = CASES / "java" / project / "pom.xml"

    def fetch(folder: Path) -> None:
        command = ["mvn", "--quiet", "--batch-mode", "--file", str(pom), COPY_JARS, f"-DoutputDirectory={folder}"]
        subprocess.run(command, check=True)

    return built(f"jars-{project}", [pom], fetch)


@functools.cache
def class_archive() -> Path:
    """The client's and the tools' classes, parsed and verified once. That halves the time of a short run."""

    def dump(folder: Path) -> None:
        java = ["java", *QUICK_START, "-Xmx1g", "-cp", f"{jars()}/*"]
        listed = folder / "classes.txt"
        # One run shows which of the JDK's classes and which lambdas a client loads, even if nobody answers it.
        impatient = write_properties(folder / "impatient", {"request.timeout.ms": 100, "default.api.timeout.ms": 100})
        with socket.create_server(("127.0.0.1", 0)) as silent:
            address = "{}:{}".format(*silent.getsockname())
            tool = ["org.apache.kafka.tools.TopicCommand", "--list", "--command-config", str(impatient)]
            run = [*java, f"-XX:DumpLoadedClassList={listed}", *tool, "--bootstrap-server", address]
            subprocess.run(run, capture_output=True)
        archived = (jar for pattern in ARCHIVED_JARS for jar in jars().glob(pattern))
        files = (file for jar in archived for file in zipfile.ZipFile(jar).namelist() if "/shaded/" not in file)
        with open(listed, "a") as names:
            names.writelines(f"{file.removesuffix('.class')}\n" for file in files if file.endswith(".class"))
        options = [f"-XX:SharedClassListFile={listed}", f"-XX:SharedArchiveFile={folder / 'classes.jsa'}"]
        subprocess.run([*java, "-Xshare:dump", *options], check=True, stdout=subprocess.DEVNULL)

    # An archive is good only for the JVM and the jars that it was made with.
    jvm = Path(shutil.which("java") or "java").resolve()
    return built("class-archive", [jvm, jars() / "sources.sha256"], dump) / "classes.jsa"


@functools.cache
def classes(program: str, project: str) -> Path:
    """The sources in `java/PROGRAM`, compiled against a project's jars. A warning is an error."""
    sources = list((CASES / "java" / program).glob("*.java"))

    def compile_into(folder: Path) -> None:
        javac = ["javac", *(f"-J{it}" for it in QUICK_START), "-Xlint:all,-path", "-Werror", "-proc:none"]
        subprocess.run([*javac, "-cp", f"{jars(project)}/*", "-d", folder, *sources], check=True)

    return built(f"{program}-for-{project}", [*sources, jars(project) / "sources.sha256"], compile_into)


def command(main_class: str, *args: object, log_level: str = "warn") -> list[str]:
    """Runs a class in Kafka's jars."""
    return [*launcher("kafka", log_level), "-cp", f"{jars()}/*", main_class, *map(str, args)]


def own_command(program: str, main_class: str, *args: object, project: str = "kafka") -> list[str]:
    """Runs a class with those whose sources are in `java/PROGRAM`, and with the resources there."""
    path = f"{jars(project)}/*:{classes(program, project)}:{CASES / 'java' / program}"
    return [*launcher(project, "warn"), "-cp", path, main_class, *map(str, args)]


def launcher(project: str, log_level: str) -> list[str]:
    logging = [f"-Dorg.slf4j.simpleLogger.{it}" for it in (f"defaultLogLevel={log_level}", "showDateTime=true")]
    archive = [f"-XX:SharedArchiveFile={class_archive()}"] if project == "kafka" else []
    return ["java", *QUICK_START, "-Xmx1g", *archive, *logging]


def write_properties(path: Path, properties: dict[str, object]) -> Path:
    """The values may hold no line breaks."""
    lines = (f"{name}={value}\n".replace("\\", "\\\\") for name, value in properties.items())
    path.write_text("".join(lines), encoding="latin-1")
    return path
