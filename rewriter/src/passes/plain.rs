//! Makes a folder without masking load its own copies of libraries, through run paths.
//!
//! Libraries that no defence changed stay where they are, and are found as the original found them.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tacit_abi::LIBRARY_FOLDER;

use crate::error::{Error, OfFile, Problem};
use crate::folder::{Draft, Source};
use tacit_elf::{Editor, Image, Linkage};

/// How a module finds its libraries.
struct Search<'a> {
    needed: Vec<&'a [u8]>,
    path: Option<&'a [u8]>,
    /// With a `DT_RUNPATH`, it takes no notice of the program's path.
    is_independent: bool,
}

impl<'a> Search<'a> {
    fn read(source: &'a Source) -> Result<Self, Error> {
        let image = Image::parse_headers(&source.data).map_err(|problem| problem.of(&source.path))?;
        let linkage = Linkage::read(&image);
        Ok(Self {
            needed: linkage.needed().collect(),
            path: linkage.run_path(),
            is_independent: linkage.value(tacit_elf::constants::DT_RUNPATH).is_some(),
        })
    }
}

/// The last pass: gives a run path to the program, and to each library that needs one.
pub fn apply(draft: &mut Draft) -> Result<(), Error> {
    let (sources, outputs) = (&draft.sources.all, &mut draft.outputs);
    let searches = sources.iter().map(Search::read).collect::<Result<Vec<_>, _>>()?;
    let mut is_copied: Vec<_> = outputs.iter().map(|output| output.bytes.is_some()).collect();
    let copy_of = |is_copied: &[bool], name: &[u8]| {
        (1..sources.len()).find(|&index| is_copied[index] && sources[index].answers_to(name))
    };
    // A library that would go past the program's path to an original needs a path of its own.
    while let Some(index) = (1..sources.len()).find(|&index| {
        let bypasses = |name: &&[u8]| {
            let comes_first = searches[0].needed.contains(name) && !name.contains(&b'/');
            (searches[index].is_independent || name.contains(&b'/'))
                && !comes_first
                && copy_of(&is_copied, name).is_some()
        };
        !is_copied[index] && searches[index].needed.iter().any(bypasses)
    }) {
        is_copied[index] = true;
    }

    let has_libraries = is_copied[1..].contains(&true);
    for index in (0..sources.len()).filter(|&index| is_copied[index]) {
        let (source, search) = (&sources[index], &searches[index]);
        let own = if index == 0 { format!("$ORIGIN/{LIBRARY_FOLDER}") } else { "$ORIGIN".into() };
        let needs_own = has_libraries && (index == 0 || search.is_independent);
        let opened = source.opened_as.iter().find(|path| index > 0 && path.is_absolute());
        let origin = opened.unwrap_or(&source.path).parent().unwrap_or(Path::new("/")).as_os_str().as_bytes();
        let old = search.path.map(|path| with_origin(path, origin));
        let path = needs_own.then(|| own.into_bytes()).into_iter().chain(old).collect::<Vec<_>>().join(&b':');
        let renames = search.needed.iter().filter_map(|&name| {
            let copy = copy_of(&is_copied, name).map(|copy| sources[copy].name.as_bytes().to_vec());
            Some((name, copy.unwrap_or_else(|| with_origin(name, origin)))).filter(|(old, new)| old != new)
        });
        let renames: Vec<_> = renames.collect();
        let bytes = outputs[index].bytes.get_or_insert_with(|| source.data.clone());
        let new_path = Some(&path[..]).filter(|&path| path != search.path.unwrap_or_default());
        if new_path.is_some() || !renames.is_empty() {
            *bytes = relink(bytes, new_path, &renames).map_err(|problem| problem.of(&source.path))?;
        }
        let is_needed = searches.iter().flat_map(|search| &search.needed).any(|name| source.answers_to(name));
        if index > 0 && !is_needed && !source.is_own() {
            draft.summary.unprotected.push(format!(
                "{} is loaded at run time; if the program asks for it by a path, it gets the original.",
                source.name.display()
            ));
        }
    }
    Ok(())
}

fn relink(bytes: &[u8], path: Option<&[u8]>, renames: &[(&[u8], Vec<u8>)]) -> Result<Vec<u8>, Problem> {
    let mut editor = Editor::new(bytes)?;
    if let Some(path) = path {
        editor.set_run_path(path);
    }
    renames.iter().try_for_each(|(old, new)| editor.rename_needed(old, new))?;
    editor.finish()
}

/// In a copy, `$ORIGIN` would be the hardened folder.
fn with_origin(mut path: &[u8], origin: &[u8]) -> Vec<u8> {
    let mut expanded = Vec::new();
    while let Some((&first, after_first)) = path.split_first() {
        let rest = path.strip_prefix(b"${ORIGIN}").or(path.strip_prefix(b"$ORIGIN"));
        match rest {
            Some(_) => expanded.extend(origin),
            None => expanded.push(first),
        }
        path = rest.unwrap_or(after_first);
    }
    expanded
}
