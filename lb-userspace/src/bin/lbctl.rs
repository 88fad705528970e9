fn main() -> std::process::ExitCode {
    lb_userspace::lbctl_main()
}
