"""The programs in examples/tensorflow/, run as scripts."""

import re
import runpy
import sys
from pathlib import Path

import pytest

pytest.importorskip("tensorflow")

EXAMPLES = Path(__file__).parents[2] / "examples" / "tensorflow"


@pytest.fixture
def example(start_server, monkeypatch, capsys):
    def run(name):  # in this process, which has imported TensorFlow already
        monkeypatch.setattr(sys, "argv", [name, f"grpc://{start_server().target}"])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figure(output, label):
    return float(re.search(rf"{label} (\S+)", output)[1])


def test_the_convolutional_classifier_learns(example):
    assert figure(example("train_convnet.py"), "test accuracy") > 0.96


def test_the_rnn_learns(example):
    output = example("train_rnn.py")

    assert figure(output, "step 0: loss") > 4.5
    assert figure(output, "test loss") < 2.6


def test_the_consumer_learns_from_what_another_process_stages(example):
    output = example("share_staging_area.py")

    assert "0 are left" in output
    assert figure(output, "test accuracy") > 0.92


def test_the_frozen_keras_application_gives_tensorflows_outputs(example):
    output = example("frozen_keras.py")

    assert figure(output, "vary by") > 0.05
    assert figure(output, "largest difference") < 0.002
