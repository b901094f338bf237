"""kcat, as Debian packages it, with its older librdkafka."""

import subprocess

import pytest

from harness.waiting import PATIENCE


@pytest.mark.elastic_too
def test_kcat_writes_and_its_group_resumes_where_it_was(bootstrap, new_topic, group):
    def kcat(*args, stdin=""):
        command = ["kcat", "-b", bootstrap, *args]
        return subprocess.run(
            command, input=stdin, stdout=subprocess.PIPE, text=True, check=True, timeout=PATIENCE
        ).stdout

    topic = new_topic(4)
    assert f'topic "{topic}" with 4 partitions' in kcat("-L")
    for values in (range(100), range(100, 200)):
        kcat("-P", "-t", topic, "-K:", "-z", "lz4", stdin="".join(f"{it}:{it}\n" for it in values))
        read = kcat("-X", "auto.offset.reset=earliest", "-e", "-G", group, topic)
        assert sorted(map(int, read.split())) == list(values)
