//! The import graph of `src/`: its layers, and that it has no cycle.

use std::collections::BTreeMap;
use std::path::Path;

/// Each layer may import from itself and from the earlier ones.
const LAYERS: [&[&str]; 9] = [
    &["ffi", "dtype", "device", "element", "error", "layout"],
    &["borrow", "copy", "deferred_drop", "fork"],
    &["tensor", "managed"],
    &["ndarray", "cuda", "image", "safetensors"],
    &["candle", "prelude"],
    &["python::runtime"],
    &["python::protocols"],
    &["python::frameworks"],
    &["python"],
];
/// The directories whose own imports are not checked.
const UNCHECKED: [&str; 1] = ["cuda"];

/// A module's path below the crate root.
type Module = Vec<String>;

/// The code of each module, without comments and tests.
fn read_modules(directory: &Path, parent: &Module, modules: &mut BTreeMap<Module, String>) {
    for path in std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let module = Vec::from_iter(parent.iter().cloned().chain((name != "mod").then_some(name)));
        if path.is_dir() {
            read_modules(&path, &module, modules);
        } else if module != ["lib"] && module.last().unwrap() != "tests" && !UNCHECKED.contains(&&*module[0]) {
            let text = std::fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|line| !line.starts_with("mod tests {"));
            modules
                .insert(module, Vec::from_iter(lines.filter(|line| !line.trim_start().starts_with("//"))).join("\n"));
        }
    }
}

/// The paths that start with `crate::`, `super::` or `self::`, made absolute.
fn list_paths(module: &Module, code: &str) -> Vec<Module> {
    let words = code.split(|c: char| !c.is_alphanumeric() && !"_:$".contains(c));
    let resolve = |word: &str| {
        let mut path = module.clone();
        for segment in word.split("::").filter(|segment| !segment.is_empty()) {
            match segment {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "self" => {}
                "ndarray_adapter" => path.push("ndarray".into()),
                name => path.push(name.into()),
            }
        }
        path
    };
    words
        .filter(|word| ["crate::", "super::", "self::"].iter().any(|prefix| word.starts_with(prefix)))
        .map(resolve)
        .collect()
}

fn read_imports() -> BTreeMap<Module, Vec<Module>> {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &Vec::new(), &mut modules);
    assert!(modules.len() > 40);
    modules.iter().map(|(module, code)| (module.clone(), list_paths(module, code))).collect()
}

#[test]
fn imports_follow_layers() {
    let find_layer = |path: &Module| {
        LAYERS
            .iter()
            .position(|layer| layer.iter().any(|name| (path.join("::") + "::").starts_with(&format!("{name}::"))))
    };
    for (module, paths) in read_imports() {
        // An inline module's `super` is its own file, which resolves to the parent here.
        for path in paths.into_iter().filter(|path| !module.starts_with(path) && path != &["dispatch"]) {
            let layer = find_layer(&path).unwrap_or_else(|| panic!("{module:?} imports {path:?} from the crate root"));
            assert!(layer <= find_layer(&module).unwrap(), "{module:?} imports {path:?} from a later layer");
        }
    }
}

#[test]
fn imports_have_no_cycle() {
    let mut imports = read_imports();
    let modules = Vec::from_iter(imports.keys().cloned());
    for (module, paths) in &mut imports {
        let find_file =
            |path: &Module| modules.iter().filter(|file| path.starts_with(file)).max_by_key(|file| file.len());
        *paths = paths.iter().filter_map(find_file).filter(|file| !module.starts_with(file)).cloned().collect();
    }
    while let Some(leaf) = imports.iter().find(|(_, files)| files.iter().all(|file| !imports.contains_key(file))) {
        imports.remove(&leaf.0.clone());
    }
    assert!(imports.is_empty(), "a cycle is among these modules: {:?}", Vec::from_iter(imports.keys()));
}
