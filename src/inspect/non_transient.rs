//! Lists the memory that a program has marked non-transient.

use tacit_hints::Record;
use tacit_hints::non_transient::SecretMemory;

use super::Section;

pub fn list(record: &SecretMemory) -> Section {
    let mut lines: Vec<_> = record.areas().iter().map(|area| format!("Marks {area}.")).collect();
    if record.is_empty() {
        lines.push("Marks nothing.".into());
    }
    for module in &record.modules {
        let name = &module.name;
        lines.extend(
            module.pages.iter().map(|it| format!("secret pages       {name}+{:#x}..{:#x}", it.start, it.end)),
        );
        lines.extend(module.secret_sites.iter().map(|site| format!("secret allocation  {name}+{site:#x}")));
    }
    let public: usize = record.modules.iter().map(|module| module.public_sites.len()).sum();
    lines.extend(record.arena.then(|| format!("Allocation sites that keep to the ordinary heap: {public}.")));
    Section::new(SecretMemory::KIND, lines, record)
}
