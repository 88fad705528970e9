//! Checks that the top-level modules of the product's crates import each other without a cycle.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use crate::shell::root;

fn sources(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| sources(&entry.path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// The first segments of the paths that follow `crate::`, including those in a braced list.
fn imported(source: &str) -> BTreeSet<String> {
    let word = |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let mut names = BTreeSet::new();
    for rest in source.split("crate::").skip(1) {
        names.insert(word(rest));
        let mut depth = 0;
        for (index, character) in rest.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (0, _) => break,
                (1, '{' | ',') => drop(names.insert(word(&rest[index + 1..]))),
                _ => {}
            }
        }
    }
    names
}

/// The modules that are on a cycle, or that import one which is.
fn tangled(mut imports: BTreeMap<String, BTreeSet<String>>) -> Vec<String> {
    let is_leaf = |imports: &BTreeMap<_, BTreeSet<_>>, name: &String| {
        imports[name].iter().all(|other| other == name || !imports.contains_key(other))
    };
    while let Some(leaf) = imports.keys().find(|name| is_leaf(&imports, name)).cloned() {
        imports.remove(&leaf);
    }
    imports.into_keys().collect()
}

#[test]
fn a_cycle_is_found() {
    let modules = [("a", "use crate::{c, b::{x, y}};"), ("b", "crate::a::f()"), ("c", "use crate::c::z;")];
    assert_eq!(tangled(modules.map(|(name, source)| (name.into(), imported(source))).into()), ["a", "b"]);
}

#[test]
fn the_products_modules_have_no_import_cycle() {
    for package in ["lb-core", "lb-userspace"] {
        let module = |entry: fs::DirEntry| {
            (entry.path().file_stem().unwrap().to_str().unwrap().to_owned(), imported(&sources(&entry.path())))
        };
        let imports: BTreeMap<_, _> =
            fs::read_dir(root().join(package).join("src")).unwrap().flatten().map(module).collect();
        assert!(imports.values().any(|names| names.len() > 1), "no imports were found in {package}");
        assert_eq!(tangled(imports), [""; 0], "in {package}");
    }
}
