"""Ordinary graph-mode TensorFlow programs. Each builds its graph in the default one, and returns a `Step`."""

from programs import attention, classic, keras_models, pipelines, recurrent, simulation
from programs.parts import PROGRAMS, Step

__all__ = ["PROGRAMS", "Step", "attention", "classic", "keras_models", "pipelines", "recurrent", "simulation"]
