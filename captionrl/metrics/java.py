"""METEOR and SPICE, from the Java programs that pycocoevalcap ships.

Its own wrappers wait for ever on a silent Java, write into the installed package and print to standard output, so
the programs are started here with the same settings.
"""

import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.resources import files
from pathlib import Path
from zipfile import BadZipFile

lazy from pycocoevalcap.spice import get_stanford_models

# Java counts as stuck after this many seconds to start, plus this many for each image.
METEOR_SECONDS = (60.0, 0.1)
SPICE_SECONDS = (600.0, 2.0)
_DOWNLOAD_SILENCE_SECONDS = 60
# METEOR reads and prints numbers in the locale's format, and text in its encoding.
_NEUTRAL_LOCALE = ("-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8")
_METEOR_ADVICE = "Install Java 8 or newer, for example with `apt install default-jre-headless`."
_SPICE_ADVICE = "Install Java 8, for example with `conda install openjdk=8`."


class Unavailable(Exception):
    """Why a metric could not be computed."""


def meteor(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[float, list[float]]:
    """METEOR 1.5 of the corpus and of each image, for tokenised text."""
    arguments = ["-Xmx2G", "-jar", _program("meteor", "meteor-1.5.jar"), "-", "-", "-stdio", "-l", "en", "-norm"]
    with _java(arguments, _time_limit(METEOR_SECONDS, len(predictions)), _METEOR_ADVICE) as process:
        assert process.stdin and process.stdout
        requests, answers = process.stdin, process.stdout

        def ask(fields: Sequence[str], lines: int) -> list[str]:
            print(" ||| ".join(field.replace("|||", "") for field in fields), file=requests, flush=True)
            return [answers.readline() for _ in range(lines)]

        statistics = []
        for prediction, captions in zip(predictions, references, strict=True):
            (line,) = ask(["SCORE", *captions, prediction], 1)
            float(line.split(" ")[0])  # raises ValueError early if Java's answer is not a list of numbers
            statistics.append(line.strip())
        *per_image, corpus = map(float, ask(["EVAL", *statistics], len(predictions) + 1))
    return corpus, per_image


def spice(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[float, list[float]]:
    """SPICE of the corpus and of each image, for tokenised text. The first call downloads Stanford CoreNLP."""
    _find_java(_SPICE_ADVICE)
    _download_corenlp()
    with tempfile.TemporaryDirectory() as folder:
        request, answer = Path(folder, "request.json"), Path(folder, "answer.json")
        pairs = enumerate(zip(predictions, references, strict=True))
        request.write_text(json.dumps([{"image_id": i, "test": test, "refs": refs} for i, (test, refs) in pairs]))
        program = _program("spice", "spice-1.0.jar")
        arguments = ["-Xmx8G", "-jar", program, str(request), "-out", str(answer), "-subset", "-silent"]
        with _java(arguments, _time_limit(SPICE_SECONDS, len(predictions)), _SPICE_ADVICE) as process:
            process.communicate()
            by_image = {int(item["image_id"]): item["scores"]["All"]["f"] for item in json.loads(answer.read_bytes())}
            per_image = [float(by_image[image]) for image in range(len(predictions))]
    return math.fsum(per_image) / len(per_image), per_image


def _program(folder: str, name: str) -> str:
    return str(files("pycocoevalcap") / folder / name)


def _time_limit(seconds: tuple[float, float], images: int) -> float:
    return seconds[0] + seconds[1] * images


def _find_java(advice: str) -> str:
    java = shutil.which("java")
    if java is None:
        raise Unavailable(f"Java was not found. {advice}")
    return java


def _download_corenlp() -> None:
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_SILENCE_SECONDS)
    try:
        with redirect_stdout(sys.stderr):
            get_stanford_models.get_stanford_models()
    except (OSError, BadZipFile) as error:
        raise Unavailable(f"Stanford CoreNLP could not be downloaded into pycocoevalcap's folder ({error}).") from error
    finally:
        socket.setdefaulttimeout(usual_timeout)


@contextmanager
def _java(arguments: list[str], seconds: float, advice: str) -> Iterator[subprocess.Popen[str]]:
    """A Java process that is ended after `seconds`. A missing or malformed answer becomes `Unavailable`."""
    command = [_find_java(advice), *_NEUTRAL_LOCALE, *arguments]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, encoding="utf-8", process_group=0
            )
        except OSError as error:
            raise Unavailable(f"Java could not start ({error}). {advice}") from error
        deadline = time.monotonic() + seconds
        watchdog = threading.Timer(seconds, _kill, [process])
        watchdog.start()
        try:
            yield process
        except (OSError, ValueError, LookupError, TypeError) as error:
            if time.monotonic() >= deadline:
                raise Unavailable(f"Java gave no answer in {seconds:.0f} s. {advice}") from error
            log.seek(0)
            raise Unavailable(f"Java failed ({log.readline().strip() or 'no usable answer'}). {advice}") from error
        finally:
            watchdog.cancel()
            if process.returncode is None:
                _kill(process)
            with suppress(OSError, ValueError):
                process.communicate()


def _kill(process: subprocess.Popen[str]) -> None:
    """Kill the whole process group if the system has groups: `java` may be a script whose child holds the pipes."""
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    else:
        process.kill()
