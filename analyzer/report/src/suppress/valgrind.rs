//! Reads Valgrind's suppression files, as `--gen-suppressions` writes them.

use tacit_elf::names;
use tacit_profile::Kind;

use super::baseline::variant_of;
use super::rule::{Condition, Rule, Step, split_lines};
use crate::Pattern;
use crate::model::{Frame, Location};

/// A line's number, and what is wrong with it.
type Problem = (usize, &'static str);

/// Reads one entry, of which `lines` has just given the opening brace, on line `opening`.
/// `None` for one that is about something else than undefined values, such as a memory leak.
pub fn parse_entry<'a>(
    lines: &mut impl Iterator<Item = (&'a str, usize)>,
    opening: usize,
    file: &str,
) -> Result<Option<Rule>, Problem> {
    let mut next = || {
        let line = lines.find(|(line, _)| !line.is_empty() && !line.starts_with('#'));
        line.ok_or((opening, "opens a suppression of Valgrind's that never ends; add the closing }"))
    };
    let (name, (error, number)) = (next()?.0, next()?);
    let (tools, error) =
        error.split_once(':').ok_or((number, "names no tool and error; write Memcheck:Cond"))?;
    let mut kinds = match error.trim() {
        _ if !tools.split(',').any(|tool| tool.trim() == "Memcheck") => Vec::new(),
        "Cond" | "User" => vec![Kind::Branch],
        "Param" => vec![Kind::Address],
        // That is also what memcheck calls the secret target of a jump.
        error if error.starts_with("Value") => vec![Kind::Address, Kind::Branch],
        _ => Vec::new(),
    };
    if error.trim() == "Param" {
        // It names the system call's argument.
        next()?;
    }
    let mut steps = Vec::new();
    loop {
        match next()? {
            ("}", _) if kinds.is_empty() => return Ok(None),
            ("}", number) if steps.is_empty() => {
                return Err((number, "ends a suppression that has no frame; add one, as fun:NAME"));
            }
            ("}", _) => break,
            _ if kinds.is_empty() => {}
            (line, number) => {
                if steps.is_empty() && is_stand_in(line) {
                    kinds = vec![Kind::Address, Kind::Branch];
                }
                steps.push(parse_step(line).ok_or((number, "is no frame; write fun:, obj:, src: or ..."))?)
            }
        }
    }
    let mut rule = Rule::new(format!("{file}:{opening}: {name}"), kinds);
    rule.conditions.push(Condition::Frames(steps));
    Ok(Some(rule))
}

/// Memcheck runs its own loops in place of these. Where one of those branches, the C library's may also index.
fn is_stand_in(frame: &str) -> bool {
    const NAMES: &str = "bcmp memcmp memchr memrchr rawmemchr strlen strnlen strcmp strncmp strcasecmp strncasecmp \
                         strchr strchrnul strrchr index rindex strcpy strncpy stpcpy strcat strncat strspn strcspn";
    let function = frame.strip_prefix("fun:").map(|name| variant_of(name).unwrap_or(name));
    NAMES.split(' ').any(|name| function == Some(name))
}

fn parse_step(line: &str) -> Option<Step> {
    if line == "..." {
        return Some(Step::Any);
    }
    // Valgrind has no classes of characters.
    let pattern = |text: &str| text.replace('[', "[[]").parse::<Pattern>().ok();
    match line.split_once(':').map(|(key, value)| (key, value.trim()))? {
        ("fun", symbol) if symbol.contains(['*', '?']) => pattern(symbol).map(Step::Symbol),
        // Memcheck names its own stand-in for a string function, by any of the function's names.
        ("fun", "bcmp") => pattern("memcmp").map(Step::Symbol),
        ("fun", symbol) => Pattern::literal(variant_of(symbol).unwrap_or(&names::source_name(symbol)))
            .parse()
            .ok()
            .map(Step::Symbol),
        ("obj", path) => pattern(path).map(Step::Module),
        ("src", place) => {
            let (file, lines) = split_lines(place);
            Some(Step::Source(pattern(file)?, lines))
        }
        _ => None,
    }
}

/// What Valgrind may call a frame's function.
pub fn names_of(location: &Location, frame: &Frame) -> Vec<String> {
    let Some(function) = &frame.function else { return vec!["???".into()] };
    let mut all = Vec::from_iter(names::spellings(function).chain(variant_of(function)).map(str::to_owned));
    // The others were inlined, and have no symbol.
    if location.frames().last().is_some_and(|outermost| std::ptr::eq(outermost, frame)) {
        all.extend(location.symbols.iter().cloned());
    }
    all
}
