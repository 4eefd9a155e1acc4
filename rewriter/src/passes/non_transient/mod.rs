//! ConTExT: records which memory holds secrets, and adds the start-up library that marks it.

mod report;
mod settings;
mod split_stack;
mod static_start;
mod survey;

use tacit_hints::non_transient::{MOST_MODULES, MOST_RANGES, SecretMemory};
use tacit_profile::Area;

use self::settings::Settings;
use self::survey::Survey;
use crate::defense::Defense;
use crate::error::{Error, Failure, OfFile};
use crate::folder::{Draft, Supplement};
use crate::options::Level;
use crate::plan::Claims;
use tacit_elf::Editor;

const LIBRARY_NAME: &str = "libtacit-nospec.so";
const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libtacit-nospec.so"));

/// A start-up library in the draft that still lacks its settings.
pub struct Pending {
    output: usize,
    settings: Settings,
}

/// Comes before masking, which must see all code that will run.
pub fn apply(
    draft: &mut Draft,
    supplement: &Supplement,
    claims: &[Claims],
) -> Result<Option<Pending>, Failure> {
    let job = draft.job;
    let sources = draft.sources.all.iter().enumerate();
    let areas = &job.profile.secret_areas | &draft.profile().secret_areas;
    let surveys = sources.map(|(index, source)| Survey::new(index, source, &job.profile));
    let mut surveys = surveys.collect::<Result<Vec<_>, _>>()?;
    let (is_static, is_masked) = (draft.sources.loader().is_none(), job.defenses.has(Defense::Mask));
    let held = |area| areas.contains(&area);
    let is_annotated = surveys.iter().any(|it| it.has_secret_section || it.asks_for_arena);
    let needs_arena = held(Area::Heap) || surveys.iter().any(|it| it.asks_for_arena);
    let own_allocator = surveys.iter().find(|it| it.brings_allocator).map(|it| it.secrets.name.clone());
    let own_calls = surveys.iter().find(|it| it.asks_kernel).map(|it| it.secrets.name.clone());
    let own_calls = own_calls.filter(|_| !is_static && (held(Area::Heap) || held(Area::Mappings)));
    let needs_stacks = held(Area::Stack) || is_annotated;

    let arena = needs_arena && !is_static && own_allocator.is_none();
    surveys.retain(|it| it.source == 0 || !it.secrets.pages.is_empty() || arena && it.allocates());
    let mut record = SecretMemory {
        modules: surveys.iter().map(|it| it.secrets.clone()).collect(),
        stacks: needs_stacks && !job.public_stack,
        arena,
        thread_storage: held(Area::ThreadStorage),
        // Another allocator takes its memory from `mmap` or `sbrk`.
        mappings: held(Area::Mappings) || needs_arena && !arena && !is_static,
        all_other_memory: false,
    };
    record.all_other_memory = is_static
        && (needs_arena || record.mappings || record.thread_storage || is_masked && !record.is_empty());
    if surveys.len() > MOST_MODULES
        || surveys.iter().map(|it| it.secrets.pages.len()).sum::<usize>() > MOST_RANGES
    {
        return Err(Error::Refused(format!(
            "secrets are spread over more than {MOST_MODULES} modules or {MOST_RANGES} ranges; name fewer secrets"
        )).into());
    }
    let mut unhooked = 0;
    if is_static && !is_masked && !record.is_empty() {
        let (source, output) = (&draft.sources.all[0], &mut draft.outputs[0]);
        let (current, trained) =
            (output.bytes.as_deref().unwrap_or(&source.data), super::trained_of(&job.profile, source));
        let added = static_start::add(&source.data, current, trained, &claims[0], &record);
        let (bytes, missed) = added.map_err(|problem| problem.of(&source.path))?;
        (output.bytes, unhooked) = (Some(bytes), missed);
    }
    let splits = supplement.splits_stack && record.stacks && !is_static;
    let quiet_calls = if splits { split_stack::apply(draft, claims)? } else { 0 };
    let facts = report::Facts {
        lacks_start_up: is_static && is_masked,
        unhooked,
        quiet_calls: supplement.splits_stack.then_some(quiet_calls),
        needs_stacks,
        own_calls,
        own_allocator: own_allocator.filter(|_| needs_arena),
    };
    report::add(
        &mut draft.summary,
        &record,
        &facts,
        draft.retrained.as_ref().map_or(&job.profile, |it| &it.profile),
    );
    surveys.iter().for_each(|survey| draft.outputs[survey.source].is_described = true);
    draft.outputs[0].hints.set(&record);
    if is_static || record.is_empty() {
        return Ok(None);
    }

    let program = &mut draft.outputs[0];
    let linked = Editor::new(program.bytes.as_deref().unwrap_or_default()).and_then(|mut editor| {
        editor.add_needed(LIBRARY_NAME.as_bytes());
        editor.finish()
    });
    program.bytes = Some(linked.map_err(|problem| problem.of(&program.source))?);
    let shadows = if is_masked { 1 + u32::from(job.options.level == Level::Base) } else { 0 };
    let output = draft.add_library(LIBRARY_NAME, LIBRARY);
    Ok(Some(Pending {
        output,
        settings: Settings { record, shadows, splits_stacks: quiet_calls > 0, surveys },
    }))
}

impl Pending {
    /// Comes after masking, which moves the places to which the allocator returns.
    pub fn finish(self, draft: &mut Draft) {
        let settings = self.settings.encode(draft);
        let library =
            draft.outputs[self.output].bytes.as_mut().expect("the library was added with its bytes");
        let at = memchr::memmem::find(LIBRARY, settings::MAGIC).expect("the library has settings");
        library[at..][..settings.len()].copy_from_slice(&settings);
    }
}
