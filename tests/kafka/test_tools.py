"""kcat and sarama, as Debian packages them. Each writes, reads in a group, and then resumes where the group was."""

import os
import subprocess
from pathlib import Path


def run(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=120, **options).stdout


def numbers(text):
    return sorted(map(int, text.split()))


def test_kcat(bootstrap, new_topic, group):
    topic, kcat = new_topic(3), ("kcat", "-b", bootstrap)
    assert f'topic "{topic}" with 3 partitions' in run(*kcat, "-L")
    for values in (range(100), range(100, 200)):
        run(*kcat, "-P", "-t", topic, "-K:", "-z", "lz4", input="".join(f"{it}:{it}\n" for it in values))
        assert numbers(run(*kcat, "-X", "auto.offset.reset=earliest", "-e", "-G", group, topic)) == list(values)


def test_sarama(bootstrap, new_topic, group, tmp_path):
    topic, program = new_topic(3), tmp_path / "sarama"
    debian = os.environ | {"GO111MODULE": "off", "GOPATH": "/usr/share/gocode"}
    run("go", "build", "-o", program, cwd=Path(__file__).parent / "sarama", env=debian)
    for first in (0, 100):
        assert numbers(run(program, bootstrap, topic, group, str(first), "100")) == list(range(first, first + 100))
