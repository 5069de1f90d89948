"""Runs a command in a QEMU guest that has two Soft-RoCE adapters and no network card.

The guest boots Debian's kernel under emulation, which needs no KVM. It sees this machine's programs
and the checkout read-only. The kernel and what the guest compiles are kept in `.rdma-guest/`.
"""

import lzma
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
KEPT = REPOSITORY / ".rdma-guest"
# Debian 12's own kernel is 6.1, whose Soft-RoCE is less sound. Later releases need no suffix.
KERNELS = ("linux-image-6.12-amd64", "linux-image-amd64")
# Soft-RoCE needs crc32_generic, but does not say so.
MODULES = ("9pnet_virtio", "9p", "veth", "sch_netem", "crc32_generic", "rdma_rxe")
TIMEOUT_SECONDS = 1800
# Under emulation, the kernel sometimes panics while it boots.
BOOTS = 4

INIT = """#!/busybox sh
for module in /modules/*; do /busybox insmod $module; done
/busybox mkdir /scratch
/busybox mount -t 9p -o trans=virtio,msize=512000,cache=mmap scratch /scratch
/busybox sh /scratch/job
/busybox poweroff -f
"""


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def kernel_package():
    for name in KERNELS:
        found = subprocess.run(["apt-cache", "depends", name], capture_output=True, text=True)
        for word in found.stdout.split()[1:]:
            if word.startswith("linux-image-"):
                return word
    raise SystemExit(f"apt knows none of {', '.join(KERNELS)}. Run: apt-get update")


def build_boot_files():
    with tempfile.TemporaryDirectory() as folder:
        tree, root = Path(folder, "tree"), Path(folder, "root")
        output_of("apt-get", "-qq", "download", kernel_package(), "busybox-static", cwd=folder)
        for package in Path(folder).glob("*.deb"):
            output_of("dpkg-deb", "--extract", package, tree)
        (kernel,) = tree.glob("boot/vmlinuz-*")
        version = kernel.name.removeprefix("vmlinuz-")
        base = tree if (tree / "lib/modules").exists() else tree / "usr"
        output_of("depmod", "-b", base, version)
        listing = ("modprobe", "-C", os.devnull, "-d", base, "-S", version, "--show-depends", "-a")
        lines = output_of(*listing, *MODULES, text=True).splitlines()
        modules = dict.fromkeys(line.split()[1] for line in lines if line.startswith("insmod"))
        (root / "modules").mkdir(parents=True)
        for order, module in enumerate(modules):
            opener = lzma.open if module.endswith(".xz") else open
            with opener(module, "rb") as source:
                (root / f"modules/{order:03}.ko").write_bytes(source.read())
        shutil.copy(next(tree.glob("**/bin/busybox")), root)
        (root / "init").write_text(INIT)
        (root / "init").chmod(0o755)
        names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
        archive = output_of("cpio", "--quiet", "-o", "-H", "newc", cwd=root, input=names.encode())
        shutil.copy(kernel, KEPT / "kernel")
        (KEPT / "initrd").write_bytes(archive)


def shared_folders():
    wanted = {Path("/usr"), Path("/etc"), REPOSITORY, Path(sys.base_prefix).resolve()}
    return sorted(folder for folder in wanted if wanted.isdisjoint(folder.parents))


def job(folders, command):
    lines = [f"/busybox ln -s usr/{name} /{name}" for name in ("bin", "sbin", "lib", "lib64")]
    kinds = {"/proc": "proc", "/sys": "sysfs", "/dev": "devtmpfs", "/dev/shm": "tmpfs"}
    for place, kind in (kinds | {"/tmp": "tmpfs"}).items():
        lines.append(f"/busybox mkdir -p {place}; /busybox mount -t {kind} none {place}")
    for tag, folder in enumerate(map(shlex.quote, map(str, folders))):
        options = "trans=virtio,msize=512000,cache=loose,ro"
        lines.append(f"/busybox mkdir -p {folder}")
        lines.append(f"/busybox mount -t 9p -o {options} folder{tag} {folder}")
    inside = shlex.join(["/bin/bash", str(HERE / "inside.sh"), *command])
    lines.append(f"cd {shlex.quote(str(REPOSITORY))}")
    lines.append("/busybox touch /scratch/begun")
    lines.append(f"({inside}; echo $? >/scratch/status) </dev/null 2>&1 | /busybox cat")
    # Powering off would cut the last lines short.
    return "\n".join([*lines, "/busybox sleep 1"])


def share(tag, folder, *options):
    path = str(folder).replace(",", ",,")
    settings = ["local", f"path={path}", f"mount_tag={tag}", "security_model=none", *options]
    return ["-virtfs", ",".join([*settings, "multidevs=remap"])]


def main(command):
    scratch, folders = KEPT / "scratch", shared_folders()
    scratch.mkdir(parents=True, exist_ok=True)
    if not (KEPT / "initrd").exists():
        build_boot_files()
    shim = ("-shared", "-fPIC", "-o", scratch / "bounded_retries.so", HERE / "bounded_retries.c")
    output_of("cc", *shim)
    (scratch / "job").write_text(job(folders, command))
    for mark in ("begun", "status"):
        (scratch / mark).unlink(missing_ok=True)
    qemu = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "3072"]
    qemu += ["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-serial", "stdio"]
    qemu += ["-kernel", KEPT / "kernel", "-initrd", KEPT / "initrd", *share("scratch", scratch)]
    # Mooncake reads the clock in its spin loops, and any clock but the TSC is slow to emulate.
    qemu += ["-append", "console=ttyS0 quiet panic=-1 mitigations=off tsc=reliable"]
    for tag, folder in enumerate(folders):
        qemu += share(f"folder{tag}", folder, "readonly=on")
    for _ in range(BOOTS):
        subprocess.run(qemu, stdin=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS, check=True)
        if (scratch / "begun").exists():
            break
        print("The guest stopped while it booted.", flush=True)
    if not (scratch / "status").exists():
        raise SystemExit("The guest stopped before the command had ended.")
    return int((scratch / "status").read_text())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
