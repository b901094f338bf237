//! The `rangelog` program again. Cargo builds a package's own binaries before its tests, so they never run stale code.

fn main() -> std::process::ExitCode {
    rangelog::main()
}
