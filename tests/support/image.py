"""Follows docker/Dockerfile with debootstrap and chroot, and runs the result in namespaces as an engine would."""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from support.tools import ROOT, TOOLS, run_tool

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# How the host reaches package registries, which a build needs too.
_BORROWED = re.compile(r"(?i)(https?|no)_proxy|PIP_INDEX_URL")
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


@dataclass
class Stage:
    root: Path
    env: dict = field(default_factory=lambda: {"PATH": _PATH})
    said: dict = field(default_factory=dict)  # the last argument of each instruction

    def command(self, arguments, mounts, env):
        """In new mount, process and IPC namespaces, so that nothing outlives it."""
        user, group = self.said.get("USER", "0:0").split(":")
        unprivileged = ["--bounding-set=-all", "--no-new-privs"] if user != "0" else []
        inside = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", *unprivileged]
        inside += ["env", "-i", "-C", self.said.get("WORKDIR", "/")]
        inside += [f"{name}={value}" for name, value in (self.env | env).items()]
        script = ["mount --bind . .", 'cd "$PWD"', "mount -t proc proc proc", "mount --bind /dev dev", *mounts]
        script += [f"exec chroot . {shlex.join([*inside, *arguments])}"]
        shell = ["sh", "-c", " && ".join([f"cd {shlex.quote(str(self.root))}", *script])]
        return ["unshare", "--mount", "--pid", "--ipc", "--kill-child", *shell]


def build(folder):
    """Each stage by its name. The default target's is empty."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    stages = {}
    text = re.sub(r"(?m)^#.*\n", "", (ROOT / "docker/Dockerfile").read_text()).replace("\\\n", "")
    for instruction, argument in re.findall(r"(?m)^(\w+) (.*)", text):
        if instruction == "FROM":
            base, _, name = argument.partition(" AS ")
            parent = stages.get(base) or _debian(base)
            stage = stages[name] = replace(parent, root=folder / (name or "final"), said=dict(parent.said))
            run_tool("cp", "-a", parent.root, stage.root)
        elif instruction == "RUN":
            env = {name: value for name, value in os.environ.items() if _BORROWED.fullmatch(name)}
            mounts = ["mount -t tmpfs tmpfs run", f"cp {_CERTIFICATES} run/ca.crt"]
            run_tool(*stage.command(["sh", "-c", argument], mounts, env | {"PIP_CERT": "/run/ca.crt"}))
        elif instruction == "COPY":
            _copy(stage, stages, *argument.split())
        elif instruction == "ENV":
            pairs = shlex.split(argument.replace("$PATH", stage.env["PATH"]))
            stage.env = stage.env | dict(pair.split("=", 1) for pair in pairs)
        else:
            assert instruction in {"WORKDIR", "LABEL", "USER", "VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD"}
            stage.said[instruction] = argument
    return stages


def _debian(base):
    suite = re.fullmatch(r"debian:(\w+)-slim", base)[1]
    root = TOOLS / "debian" / suite
    if not root.exists():
        unfinished = root.with_suffix(".new")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        run_tool("debootstrap", "--variant=minbase", suite, unfinished)
        unfinished.rename(root)
    return Stage(root)


def _copy(stage, stages, *arguments):
    if arguments == (".", "."):
        destination = stage.root / stage.said["WORKDIR"].lstrip("/")
        destination.mkdir(exist_ok=True)
        for name in re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()):
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, destination / name, ignore=shutil.ignore_patterns("__pycache__"))
            elif (ROOT / name).exists():
                shutil.copy(ROOT / name, destination)
    else:
        origin, source, destination = arguments
        run_tool("cp", "-a", f"{stages[origin.removeprefix('--from=')].root}{source}", f"{stage.root}{destination}")


class Container:
    """The image as its own user, with no capabilities, a read-only root and one volume."""

    def __init__(self, image, network, volume):
        self.process = None
        self._image = image
        self._network = network
        inside = image.said["VOLUME"].lstrip("/")
        run_tool("cp", "-a", image.root / inside, volume)  # a new volume starts as the image's folder
        self._mounts = [f"mount --bind {shlex.quote(str(volume))} {inside}", "mount -o remount,bind,ro ."]

    def start(self):
        command = self._command(json.loads(self._image.said["ENTRYPOINT"]) + json.loads(self._image.said["CMD"]))
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def server(self):
        (first,) = psutil.Process(self.process.pid).children()
        return first

    def run(self, *arguments):
        """As a second container on the same network and volume."""
        return run_tool(*self._command(arguments), check=False)

    def healthy(self):
        return self.run(*json.loads(self._image.said["HEALTHCHECK"].partition(" CMD ")[2])).returncode == 0

    def kill(self):
        if self.process is not None and self.process.poll() is None:
            for each in psutil.Process(self.process.pid).children():  # a change of user has undone --kill-child
                each.kill()
            self.process.kill()
            self.process.communicate()

    def _command(self, arguments):
        return ["ip", "netns", "exec", self._network, *self._image.command(arguments, self._mounts, {})]
