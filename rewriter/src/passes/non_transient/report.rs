//! Tells the user what is marked, and what is not.

use serde_json::json;
use tacit_hints::non_transient::SecretMemory;
use tacit_profile::{Module, Profile};

use crate::defense::Defense;
use crate::folder::Summary;

/// What the record does not show.
pub struct Facts {
    pub lacks_start_up: bool,
    /// How many places in a static program had no room for a jump to its start-up code.
    pub unhooked: usize,
    /// How many calls change to the unmarked stack, if that was asked for.
    pub quiet_calls: Option<usize>,
    pub needs_stacks: bool,
    /// The module whose allocator keeps secret blocks out of the arena.
    pub own_allocator: Option<String>,
    /// A module that gets memory past the start-up library.
    pub own_calls: Option<String>,
}

pub fn add(summary: &mut Summary, record: &SecretMemory, facts: &Facts, profile: &Profile) {
    let pages = record.page_count();
    let secret_sites: usize = record.modules.iter().map(|module| module.secret_sites.len()).sum();
    let public_sites: usize = record.modules.iter().map(|module| module.public_sites.len()).sum();
    let static_pages = format!("{pages} static page{}", if pages == 1 { "" } else { "s" });
    let marked = [vec![static_pages.as_str()], record.areas()].concat().join(", ");
    let mut lines = vec![format!("Marked non-transient: {marked}.")];
    lines.extend(record.arena.then(|| {
        format!("Allocation sites: {secret_sites} secret, {public_sites} public. Those that training missed count as secret.")
    }));
    lines.extend(
        facts
            .quiet_calls
            .map(|calls| format!("Calls that use no secret, and run on an unmarked stack: {calls}.")),
    );
    let details = json!({
        "calls_on_unmarked_stack": facts.quiet_calls.unwrap_or(0),
        "static_pages": pages,
        "secret_allocation_sites": secret_sites,
        "public_allocation_sites": public_sites,
        "stacks": record.stacks,
        "arena": record.arena,
        "thread_storage": record.thread_storage,
        "mappings": record.mappings,
        "all_other_memory": record.all_other_memory,
    });
    summary.add(Defense::NonTransient, &details, lines);
    summary.unprotected.extend(unprotected(record, facts));
    // Masking lists these itself.
    if !summary.defenses.has(Defense::Mask) {
        summary.unprotected.extend(beyond_reach(profile, summary.defenses.has(Defense::DualPath)));
    }
    if !record.is_empty() {
        summary.notes.extend([
            "On today's CPUs, only the tacit_nospec kernel module makes the marks take effect.".into(),
            "A secret that another input copies to unmarked memory can be read transiently there.".into(),
        ]);
    }
}

fn unprotected(record: &SecretMemory, facts: &Facts) -> Vec<String> {
    let mut gaps = Vec::new();
    if facts.needs_stacks && !record.stacks && !record.all_other_memory {
        gaps.push("Secrets on the stack, which --public-stack leaves unmarked.".into());
    } else if record.is_empty() {
        gaps.push(
            "Training saw no secret in memory, so nothing is marked; name one, as with --secret-file.".into(),
        );
    }
    if facts.lacks_start_up && !record.is_empty() {
        gaps.push(
            "All secrets on today's CPUs: a static program that is masked gets no start-up code to call the kernel module."
                .into(),
        );
    }
    if facts.unhooked > 0 {
        gaps.push(format!(
            "Memory that the program gets at {} places, where there is no room for the code that marks it.",
            facts.unhooked
        ));
    }
    gaps.extend(facts.own_allocator.iter().map(|name| {
        format!("Secret heap blocks, unless they come from mmap or sbrk: {name} brings its own allocator.")
    }));
    gaps.extend(
        facts.own_calls.iter().map(|name| {
            format!("Memory that {name} gets with a system call of its own, past the C library.")
        }),
    );
    gaps
}

/// Dual-path accounts for each secret branch itself.
fn beyond_reach(profile: &Profile, has_dual_path: bool) -> Vec<String> {
    let branches = |module: &Module| if has_dual_path { 0 } else { module.secret_branches.len() };
    let leaks: usize = profile.modules.iter().map(|it| branches(it) + it.secret_addresses.len()).sum();
    let leaks = (leaks > 0).then(|| {
        format!("Branches and addresses that show a secret without speculation, which marking does not hide: {leaks}.")
    });
    let started = profile.executed_programs.iter();
    leaks
        .into_iter()
        .chain(started.map(|it| format!("The memory of {}, which the program starts.", it.display())))
        .collect()
}
