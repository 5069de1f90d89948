"""Packs what the GPU tests and benchmarks need without a network. See docs/contributing.md.

Run it on x86-64 Debian or Ubuntu, with the Python in which `make setup` installed SGLang.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

KIT = Path(__file__).resolve().parent
REPOSITORY = KIT.parents[1]
ARCHIVE = REPOSITORY / ".gpu-kit" / "bundle.tar.xz"
MIB = 1 << 20
MOONCAKE_RELEASES = ("0.3.14", "0.3.13.post1")

_PLATFORMS = ["manylinux1", "manylinux2014", *(f"manylinux_2_{n}" for n in range(5, 36))]
# Large, and never loaded by a text model behind the Python HTTP server.
_UNUSED = (
    "sglang/srt/rust_extensions/_bench.*.so",
    "sglang/srt/rust_extensions/_server.*.so",
    "zstandard/_cffi*.so",
)
_NIXL_ROOTS = (
    "nixl_cu13/*.so",
    "nixl_cu13.libs/nixl/libplugin_UCX.so",
    ".nixl_cu13.*/plugins/libplugin_UCX.so",
    "nixl_cu13.libs/ucx/libuc[mt]_cuda.so*",
)
_LARGE_FILE_BYTES = 256 << 10
# The machine's own copies of these must be used.
_ON_THE_MACHINE = re.compile(
    r"lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|z|ssl|crypto|cuda|cudart)\.so"
)


def output_of(*command: str | Path, **options: object) -> str:
    return str(subprocess.check_output(command, text=True, **options))


def unpack_wheels(work: Path, python: str, mooncake: str) -> None:
    lines = (KIT / "requirements.txt").read_text().splitlines()
    pins = [f"{name}=={metadata.version(name)}" for name in lines if not name.startswith("#")]
    output_of(
        *(sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"),
        *("--no-deps", "--only-binary=:all:", f"--python-version={python}", "--dest", work),
        *(f"--platform={platform}_x86_64" for platform in _PLATFORMS),
        *(*pins, f"mooncake-transfer-engine-cuda13=={mooncake}"),
    )
    for wheel in work.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(work / "site")
    for path in (path for pattern in _UNUSED for path in (work / "site").glob(pattern)):
        path.unlink()


def declare_checkout(site: Path) -> None:
    """SGLang finds plugins by their entry points. The code itself is imported from the checkout."""
    for name in ("sgl_disagg_ext", "sgl_disagg_cpu"):
        installed = metadata.distribution(name)
        folder = site / f"{name}-{installed.version}.dist-info"
        folder.mkdir()
        fields = f"Name: {installed.name}\nVersion: {installed.version}\n"
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\n{fields}")
        (folder / "entry_points.txt").write_text(installed.read_text("entry_points.txt") or "")


def unpack_system_packages(work: Path) -> Path:
    """Returns the folder with libmlx5, which Mooncake links even where there is no adapter."""
    output_of("apt-get", "-qq", "download", "ibverbs-providers", "make", cwd=work)
    for package in work.glob("*.deb"):
        output_of("dpkg", "--extract", package, work / "system")
    (work / "bin").mkdir()
    shutil.copy(work / "system/usr/bin/make", work / "bin")
    return next((work / "system").rglob("libmlx5.so.1")).parent


def keep_what_the_engine_links(work: Path, more_libraries: Path) -> None:
    """Adds the system's libraries, and drops Mooncake's store, tools and collectives."""
    site, engine = work / "site", work / "site/mooncake/engine.so"
    listing = output_of("ldd", engine, env=os.environ | {"LD_LIBRARY_PATH": str(more_libraries)})
    linked = {engine}
    (work / "lib").mkdir()
    for name, location in re.findall(r"(\S+) => (\S+)", listing):
        if _ON_THE_MACHINE.match(name):
            continue
        if not (path := Path(location).resolve()).is_file():
            sys.exit(f"Mooncake needs {name}, which is not installed here. Run: make setup")
        linked.add(path)
        if site not in path.parents:
            shutil.copy(path, work / "lib" / name)
    for path in site.glob("mooncake*/**/*"):
        if path.stat().st_size > _LARGE_FILE_BYTES and path not in linked:
            path.unlink()


def keep_what_nixl_links(site: Path) -> None:
    """Drops its back ends for storage, and UCX's for adapters, which one GPU does not need."""
    roots = [path for pattern in _NIXL_ROOTS for path in site.glob(pattern)]
    found = re.findall(r"=> (/\S+)", output_of("ldd", *roots))
    linked = {*roots, *(Path(location).resolve() for location in found)}
    for path in [*site.glob("nixl*/**/*"), *site.glob(".nixl*/**/*")]:
        if ".so" in path.name and path not in linked:
            path.unlink()


def compress(work: Path) -> None:
    ARCHIVE.parent.mkdir(exist_ok=True)
    packer = "--use-compress-program=xz --threads=0 --x86 --lzma2=preset=6"
    output_of(
        "tar", "--create", packer, "--file", work / "bundle", "-C", work, "site", "lib", "bin"
    )
    shutil.move(work / "bundle", ARCHIVE)


def checkout_bytes() -> int:
    command = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    paths = (REPOSITORY / name for name in output_of(*command, cwd=REPOSITORY).split("\0"))
    return sum(path.stat().st_size for path in paths if path.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mooncake", choices=MOONCAKE_RELEASES, default=MOONCAKE_RELEASES[0])
    parser.add_argument("--python", default="3.12", help="the GPU machine's version")
    parser.add_argument("--limit-mib", type=float, default=64, help="for bundle and checkout")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder).resolve()
        try:
            unpack_wheels(work, options.python, options.mooncake)
            declare_checkout(work / "site")
            keep_what_the_engine_links(work, unpack_system_packages(work))
            keep_what_nixl_links(work / "site")
            compress(work)
        except metadata.PackageNotFoundError as error:
            sys.exit(f"{error}. Run: make gpu-kit")
        except subprocess.CalledProcessError as error:
            sys.exit(f"{error.cmd[0]} failed, and its own message is above.")
    bundle, checkout = ARCHIVE.stat().st_size / MIB, checkout_bytes() / MIB
    print(f"{ARCHIVE}: {bundle:.1f} MiB, and {bundle + checkout:.1f} MiB with the checkout.")
    if bundle + checkout > options.limit_mib:
        sys.exit(f"That is over the limit of {options.limit_mib:g} MiB.")


if __name__ == "__main__":
    main()
