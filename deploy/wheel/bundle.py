"""Makes the server's wheel stand alone, with the libraries that it uses and their licences.

Usage: python bundle.py WHEEL BUILD_FOLDER OUTPUT_FOLDER

It needs auditwheel, patchelf and wheel on PATH. The licences are those of Debian's packages.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

# The C and C++ runtimes, which stay the system's. The platform tag says how new they must be.
RUNTIME = re.compile(r"ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so\..*")
COMMON_LICENCES = Path("/usr/share/common-licenses")


def run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def unpack(wheel: Path, folder: Path) -> Path:
    """Unpacks a wheel below a new folder, and returns the root of its files."""
    run("wheel", "unpack", "--dest", folder, wheel)
    (root,) = folder.iterdir()
    return root


def outside_libraries(root: Path) -> set[Path]:
    """The libraries that an unpacked wheel's programs load from elsewhere, but for the runtimes."""
    listing = run("ldd", *root.glob("stepwell_server/bin/*"))
    loaded = map(Path, re.findall(r"=> (/.*) \(0x", listing))
    return {
        path for path in loaded if not path.is_relative_to(root) and not RUNTIME.match(path.name)
    }


def outside_headers(build: Path) -> set[Path]:
    """The headers from outside the checkout that were compiled into the programs."""
    listing = run("ninja", "-C", build, "-t", "deps")
    names = set(re.findall(r"^ +(.+)", listing, re.MULTILINE))
    paths = (Path(os.path.normpath(build / name)) for name in names)
    return {path for path in paths if not path.is_relative_to(build.parent)}


def packages_of(files: Iterable[Path]) -> set[str]:
    """The Debian packages that installed the files. Exits if one of the files has no package."""
    # /lib is a link to /usr/lib, and dpkg knows a file by only one of its two names.
    spellings = {file: (str(file), f"/usr{file}", str(file).removeprefix("/usr")) for file in files}
    query = ["dpkg-query", "--search", *{name for names in spellings.values() for name in names}]
    answer = subprocess.run(query, capture_output=True, text=True).stdout
    found = re.findall(r"^([^\s:,]+)(?:[:,].*)?: (/.*)", answer, re.MULTILINE)
    owners = {name: package for package, name in found}
    packages = set()
    for file, names in spellings.items():
        known = owners.keys() & names
        if not known:
            sys.exit(
                f"The server was built with {file}, which is in no Debian package, so its licence "
                "is unknown. Build it with the system's compiler and libraries."
            )
        packages.add(owners[known.pop()])
    return packages


def copy_licences(packages: Iterable[str], folder: Path) -> None:
    """Copies each package's copyright file, and the full licences that those files refer to."""
    common = folder / COMMON_LICENCES.name
    common.mkdir(parents=True)
    for package in packages:
        notice = Path("/usr/share/doc", package, "copyright")
        if not notice.exists():
            sys.exit(f"{notice} is missing. Reinstall {package} with its documentation.")
        shutil.copyfile(notice, folder / f"{package}.txt")
        text = notice.read_text("utf-8", "replace")
        for licence in COMMON_LICENCES.iterdir():
            if re.search(rf"{re.escape(str(licence))}(?![-.]?\w)", text):
                shutil.copyfile(licence, common / licence.name)


def main(wheel: Path, build: Path, output: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        libraries = outside_libraries(unpack(wheel, scratch / "plain"))
        packages = packages_of(libraries | outside_headers(build))

        run("auditwheel", "repair", "--zip-compression-level=0", "--wheel-dir", scratch, wheel)
        (repaired,) = scratch.glob("*.whl")
        root = unpack(repaired, scratch / "repaired")
        # auditwheel counts on the system for a few more libraries, such as zlib.
        for library in outside_libraries(root):
            shutil.copy(library, root / "stepwell_server.libs")
        if left := outside_libraries(root):
            sys.exit(f"The wheel's programs still load {', '.join(map(str, left))}.")

        (metadata,) = root.glob("*.dist-info")
        copy_licences(packages, metadata / "licenses")
        run("wheel", "pack", "--dest-dir", output, root)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
