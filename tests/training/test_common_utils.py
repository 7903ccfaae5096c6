import logging
import os
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from replaymem.compat import common_utils


def test_tensorboard_reads_each_scalar_at_once(extra, tmp_path):
    reader = extra("tensorboard.backend.event_processing.event_accumulator")
    first, second = (common_utils.TensorBoardLogger(tmp_path / "run") for _ in range(2))
    for step, value in enumerate([1, np.float16(0.5), np.array([-2.0])]):
        first.log_scalar("# samples", value, np.int64(step))
    second.log_scalar("other", 7, 3)
    events = reader.EventAccumulator(str(tmp_path / "run")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("# samples")] == [(0, 1), (1, 0.5), (2, -2)]
    assert [(e.step, e.value) for e in events.Scalars("other")] == [(3, 7)]
    first.close()


@pytest.mark.parametrize("value", [None, "3", [1, 2]])
def test_only_a_number_is_logged(tmp_path, value):
    with pytest.raises(ValueError, match="value"):
        common_utils.TensorBoardLogger(tmp_path).log_scalar("loss", value, 0)


def test_the_class_is_a_logging_stream(capsys):
    logging.StreamHandler(common_utils.TqdmStream).handle(logging.makeLogRecord({"msg": "hi"}))
    assert capsys.readouterr().out == "hi\n"


def test_defaults_are_beside_the_caller_or_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="default_path"):
        common_utils.get_configs("absent")
    (tmp_path / "config.json.dist").write_text('{"from": "cwd"}')
    assert common_utils.get_configs("absent") == ({"from": "cwd"}, {})
    common_utils.create_directory(tmp_path / "a/b")
    common_utils.create_directory("")
    (tmp_path / "a/b/config.json.dist").write_text('{"from": "caller"}')
    (tmp_path / "a/b/run.py").write_text("found = get_configs('config.json.dist')")
    script = runpy.run_path("a/b/run.py", {"get_configs": common_utils.get_configs})
    assert script["found"] == ({"from": "caller"}, {"from": "cwd"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_in_any_unicode_encoding(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_bytes('{\r\n"name": "é"}\r\n'.encode(encoding))
    assert common_utils.get_configs(path, default_path=path) == ({"name": "é"},) * 2


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"{\n,}", "line 2"), (b'\n"\xe9"', "line 2.*UTF-8"), (b"[" * 10**6, "nested"), (b"", "JSON")],
    ids=["syntax", "encoding", "nesting", "empty"],
)
def test_a_bad_config_is_named(tmp_path, contents, message):
    (tmp_path / "mine.json").write_bytes(contents)
    with pytest.raises(ValueError, match=rf"mine\.json.*{message}"):
        common_utils.get_configs(None, default_path=tmp_path / "mine.json")


def test_environment_switches(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert common_utils.obtain_config(SimpleNamespace(obj=7)) == 7
    assert os.environ == {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    common_utils.obtain_config(SimpleNamespace(obj=7), use_gpu=False)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    for expected in ["3", "0"]:
        common_utils.mute_tf_logs_if_needed()
        assert os.environ["TF_CPP_MIN_LOG_LEVEL"] == expected
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"


def test_model_paths(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    find, absent = common_utils.get_model_path_if_exists, tmp_path / "absent"
    assert find(tmp_path, absent, "VAE") == find(None, tmp_path, "VAE") == tmp_path
    assert find(None, absent, "VAE") is None
    assert "VAE" in caplog.text
    for path in [absent, ""]:
        with pytest.raises(ValueError, match="VAE"):
            find(path, tmp_path, "VAE")
