import json
import os
import subprocess
import sys

import pytest


def logged(setup, code, **env):
    program = f"import logging, warnings; from enginetune import logs; logs.{setup}\n"
    program += f"log = logging.getLogger('enginetune.test')\n{code}"
    result = subprocess.run([sys.executable, "-c", program], env=os.environ | env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    return result.stderr.splitlines()


def test_a_pod_writes_one_object_a_line_with_its_job_target_and_trial():
    code = "log.info('two\\nlines', extra={'trial': 0}); warnings.warn('old')"
    first, second = map(json.loads, logged("for_pod(job='bert', target='h100', worker=None)", code))
    assert first.pop("time").endswith("+00:00")
    assert first == {
        "level": "info",
        "message": "two\nlines",
        "job": "bert",
        "target": "h100",
        "trial": 0,
        "logger": "enginetune.test",
    }
    assert (second["level"], second["job"]) == ("warning", "bert")


def test_a_terminal_gets_warnings_as_harmless_text():
    assert logged("for_terminal()", "log.info('quiet'); log.warning('a\\x1b[2Jb')") == ["Warning: a\\x1b[2Jb"]


def test_the_level_can_be_set():
    assert logged("for_terminal()", "log.debug('detail')", ENGINETUNE_LOG_LEVEL="debug") == ["detail"]
    assert "ENGINETUNE_LOG_LEVEL=loud is ignored" in logged("for_terminal()", "", ENGINETUNE_LOG_LEVEL="loud")[0]


@pytest.mark.parametrize("setup", ["for_pod()", "for_terminal()"])
def test_no_credential_is_logged(setup):
    code = "try: raise OSError('https://a.test/m?sig=abc')\nexcept OSError: log.exception('with %s', 'hunter2hunter2')"
    text = "".join(logged(setup, code, HF_TOKEN="hunter2hunter2"))
    assert "OSError: https://a.test/m" in text
    assert "sig=abc" not in text
    assert "hunter2" not in text
