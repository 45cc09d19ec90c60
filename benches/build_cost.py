"""Prints what the default features add to a dependent crate's release build, as a Markdown table."""

import resource
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = ROOT / "target/build-cost"
MANIFEST = f"""
[package]
name = "build-cost"
version = "0.0.0"
edition = "2024"

[dependencies]
dlbridge = {{ path = "{ROOT}" }}
ndarray = "0.17"

[profile.release]
strip = true

[workspace]
"""
TEMPLATE = """
fn main() {{
    let array = ndarray::Array2::<f32>::ones(std::hint::black_box((3, 4))).reversed_axes();
    println!("{{:?}}", {});
}}
"""
PROGRAMS = {
    "baseline": "array.as_standard_layout().as_slice()",
    "copy": "dlbridge::DlTensor::from(array).copy().unwrap().as_slice::<f32>().ok()",
    "cast": "dlbridge::DlTensor::from(array).cast::<f64>().unwrap().copy().unwrap().as_slice::<f64>().ok()",
}


def run_cargo(command: str, *arguments: str) -> float:
    """Returns the CPU time that the command took, in seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        ["cargo", command, "--quiet", "--release", "--target-dir", "target", *arguments], cwd=PROJECT, check=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure_compile_time(package: str) -> float:
    run_cargo("clean", "--package", package)
    return run_cargo("build", "--package", package)


def main() -> None:
    (PROJECT / "src/bin").mkdir(parents=True, exist_ok=True)
    (PROJECT / "Cargo.toml").write_text(MANIFEST)
    shutil.copy(ROOT / "Cargo.lock", PROJECT)
    for name, expression in PROGRAMS.items():
        (PROJECT / f"src/bin/{name}.rs").write_text(TEMPLATE.format(expression))
    run_cargo("build")
    sizes = {name: (PROJECT / "target/release" / name).stat().st_size for name in PROGRAMS}
    rounds = [(measure_compile_time("ndarray"), measure_compile_time("dlbridge")) for _ in range(2)]
    ndarray_time, own_time = map(min, zip(*rounds, strict=True))
    print("| Measure | Cost |\n| --- | --- |")
    print(
        f"| CPU time to compile | {own_time:.1f} s, or {own_time / ndarray_time:.1f}x ndarray's {ndarray_time:.1f} s |"
    )
    print(f"| Added to a stripped binary that converts and copies | {(sizes['copy'] - sizes['baseline']) // 1000} kB |")
    print(f"| The same, if it also casts | {(sizes['cast'] - sizes['baseline']) // 1000} kB |")


if __name__ == "__main__":
    main()
