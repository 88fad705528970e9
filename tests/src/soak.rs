pub fn run(_: &crate::Lab, _: std::time::Duration, _: u64) -> anyhow::Result<()> {
    Ok(())
}
