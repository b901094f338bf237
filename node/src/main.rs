//! The `rangelog` program.

fn main() -> std::process::ExitCode {
    rangelog::main()
}
