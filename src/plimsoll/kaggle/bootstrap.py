"""One session of a Plimsoll job: find the token, fetch the pinned code, install it beside torch, and hand over.

`plimsoll kaggle render` fills in PINS. This is the only file that Kaggle gets, so it imports nothing of Plimsoll's and
holds no secret. It also runs as a notebook cell, or on any other Linux machine that has torch and huggingface_hub.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
import zipfile
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, NoReturn

PINS: dict[str, Any] = {}
# `plimsoll kaggle push` sets this to what is left of the week's quota.
SECONDS_ALLOWED = float("inf")

KAGGLE = Path("/kaggle")
TOKEN_FILE = "hf_token.txt"


def fail(cause: str, fix: str) -> NoReturn:
    raise SystemExit(f"error: {cause}\nFix: {fix}")


def on_kaggle() -> bool:
    """Kaggle's login variables are set on laptops too. Only this one marks a session."""
    return bool(os.getenv("KAGGLE_KERNEL_RUN_TYPE"))


def scratch_disk() -> Path:
    """On Kaggle, the roomiest disk that is not saved as output: the working folder is small, and input is read-only."""
    usual = Path(tempfile.gettempdir())
    if not on_kaggle():
        return usual
    writable = [path for path in (KAGGLE / "temp", usual, Path.home()) if os.access(path, os.W_OK)]
    return max(writable, key=lambda path: (not path.is_relative_to(KAGGLE / "working"), shutil.disk_usage(path).free))


def tokens(dataset: str | None) -> Iterator[tuple[str, str]]:
    """Each place that may hold the Hub's token, with what it holds."""
    yield "$HF_TOKEN", os.getenv("HF_TOKEN", "").strip()
    if not on_kaggle():
        yield "the Hugging Face login", import_module("huggingface_hub").get_token() or ""
        return
    try:
        secret = import_module("kaggle_secrets").UserSecretsClient().get_secret("HF_TOKEN").strip()
    except Exception:  # A secret that is not attached shows as any of several errors.
        secret = ""
    yield "the Kaggle secret HF_TOKEN", secret
    for mount in (f"datasets/{dataset}", dataset.split("/")[1]) if dataset else ():
        path = KAGGLE / "input" / mount / TOKEN_FILE
        yield str(path), path.read_text("utf-8-sig").strip() if path.is_file() else ""


def find_token(dataset: str | None) -> str:
    tried = []
    for place, token in tokens(dataset):
        if token:
            print(f"{'Token':<11}from {place}", flush=True)
            return token
        tried.append(place)
    fix = "Run `plimsoll kaggle token`, and push again." if on_kaggle() else "Set HF_TOKEN, or run `hf auth login`."
    fail(f"There is no Hugging Face token in {', '.join(tried)}.", fix)


def fetch(sha256: str, token: str, scratch: Path) -> Path:
    """Pinned by content, because pruning checkpoints rewrites the repo's history and with it every commit id."""
    from huggingface_hub import hf_hub_download

    name, repo = f"files/{sha256}", PINS["repo"]
    for wait in (5, 30, 120, 0):
        try:
            path = Path(hf_hub_download(repo, name, revision=PINS["branch"], token=token, local_dir=scratch))
            break
        except Exception as error:
            responses = [getattr(each, "response", None) for each in (error, error.__cause__)]
            if not wait or any(getattr(each, "status_code", 0) in (401, 403, 404) for each in responses):
                cause = f"Cannot fetch {name} from {repo}: {' '.join(str(error).replace(token, '***').split())}"
                fail(cause, "Check that the session has internet access, and that the token may read the repo.")
            time.sleep(wait)
    if hashlib.sha256(path.read_bytes()).hexdigest() != sha256:
        fail(f"{name} in {repo} does not match its SHA-256, so it is not run.", "Render again.")
    return path


def is_met(text: str) -> bool:
    from packaging.requirements import Requirement

    wanted = Requirement(text)
    try:
        return wanted.specifier.contains(metadata.version(wanted.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def install(requirements: list[str], folder: Path) -> Path:
    """The Python of a new environment that sees this one's packages, and cannot change them."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    inherited = [path for path in sys.path if path.endswith("-packages")]
    (packages / "host.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in inherited))
    python = folder / "bin" / "python"
    if not all(map(is_met, requirements)):
        # This torch was built for this machine's driver, so nothing may bring another.
        (pin := folder / "torch.txt").write_text(f"torch=={metadata.version('torch')}")
        pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--constraint", pin]
        if run([*pip, *requirements], {}):
            fail(f"The requirements cannot be installed beside {pin.read_text()}.", "See pip's message above.")
    return python


def run(command: list[object], variables: dict[str, str]) -> int:
    """Through a pipe, since a notebook shows only what Python prints. Whatever interrupts this stops the child."""
    words, environment = [str(word) for word in command], os.environ | variables
    with subprocess.Popen(
        words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as child:
        stops = (signal.SIGTERM, signal.SIGUSR1)
        handlers = {each: signal.signal(each, lambda number, _: child.send_signal(number)) for each in stops}
        try:
            for line in child.stdout or ():
                print(line, end="", flush=True)
        except BaseException:
            child.terminate()
            try:
                print(child.communicate()[0], end="", flush=True)
            finally:
                child.kill()  # Only a second interrupt gets here before the child has saved and ended.
            raise
        finally:
            for each, handler in handlers.items():
                signal.signal(each, handler)
    return child.returncode


def main() -> None:
    started = time.monotonic()
    if not PINS:
        fail("This is the template, and names no job.", "`plimsoll kaggle render` writes the script to run.")
    token = find_token(PINS["token_dataset"])
    with tempfile.TemporaryDirectory(prefix="plimsoll-", dir=scratch_disk()) as name:
        scratch = Path(name)
        job = fetch(PINS["job"], token, scratch)
        with zipfile.ZipFile(fetch(PINS["code"], token, scratch)) as archive:
            archive.extractall(scratch / "code")
        python = install(PINS["requirements"], scratch / "python")
        # The pinned code goes before any Plimsoll that the machine has.
        search = os.pathsep.join(filter(None, [f"{scratch}/code", os.getenv("PYTHONPATH")]))
        variables = {"HF_TOKEN": token, "PYTHONPATH": search, "PYTHONUNBUFFERED": "1"}
        if on_kaggle():
            variables |= {"HF_HOME": f"{scratch}/huggingface", "PLIMSOLL_CACHE": f"{scratch}/cache"}
        status = run([python, "-P", "-m", "plimsoll.kaggle.session", job, scratch, started, SECONDS_ALLOWED], variables)
    if status:
        raise SystemExit(status if status > 0 else 128 - status)


if __name__ == "__main__":
    main()
