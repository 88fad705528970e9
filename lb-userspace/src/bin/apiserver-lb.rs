fn main() -> std::process::ExitCode {
    lb_userspace::agent_main()
}
