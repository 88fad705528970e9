//! Checks of the manual's pages.

use std::fs;

use lb_lab::manual;

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
    };
    let mut broken = Vec::new();
    for page in manual::pages().unwrap() {
        let text = fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0)) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
            if !target.exists() || !(wanted.is_empty() || fs::read_to_string(target).is_ok_and(has_anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn the_manual_has_every_flag_value_and_variable_and_a_runbook_for_each_alert() {
    let read = |path| fs::read_to_string(crate::shell::root().join(path)).unwrap();
    let keys = |path| -> Vec<_> {
        let is_top_level = |line: &&str| line.starts_with(char::is_alphabetic);
        read(path)
            .lines()
            .filter(is_top_level)
            .filter_map(|line| Some(format!("`{}`", line.split_once(':')?.0)))
            .collect()
    };
    let mut names =
        [keys("deploy/chart/values.yaml"), keys("deploy/ansible/roles/apiserver_lb/defaults/main.yml")].concat();
    names.extend(read("deploy/chart/files/flags.txt").lines().map(|flag| format!("| `{flag}")));
    let alerts = read("deploy/chart/files/alerts.yaml");
    names.extend(alerts.lines().filter_map(|line| Some(format!("### {}\n", line.split_once("- alert: ")?.1))));
    let pages = read("docs/reference.md") + &read("docs/runbooks.md");
    assert!(names.len() > 60, "{names:?}");
    names.retain(|name| !pages.contains(name));
    assert_eq!(names, [""; 0]);
}
