//! The forms in which a report is written.

mod html;
mod sarif;
mod text;

use std::rc::Rc;

use serde::Serialize;
use tacit_profile::Kind;

use crate::model::{Finding, Location};
use crate::{Error, Report};
use tacit_output::{counted, printable_json};

/// How a report is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// The leading findings, or all of them.
    Text {
        /// Whether to list every finding, not only the first few.
        is_complete: bool,
    },
    /// For scripts.
    Json,
    /// For code scanning.
    Sarif,
    /// One page that needs no other file.
    Html,
}

#[derive(Serialize)]
struct Versioned<'a> {
    format: &'a str,
    version: u32,
    #[serde(flatten)]
    report: &'a Report,
}

impl Report {
    /// The whole report as text.
    pub fn render(&self, format: Format) -> Result<String, Error> {
        match format {
            Format::Text { is_complete } => Ok(text::render(self, is_complete)),
            Format::Json => json(&Versioned { format: "tacit-report", version: 1, report: self }),
            Format::Sarif => json(&sarif::log(self)),
            Format::Html => html::render(self).map_err(|error| Error::Format(error.to_string())),
        }
    }
}

fn json(value: &impl Serialize) -> Result<String, Error> {
    let text = serde_json::to_string(value).map_err(|error| Error::Format(error.to_string()))?;
    Ok(printable_json(&text) + "\n")
}

/// "2 branch, 16 address".
fn kind_counts<'a>(findings: impl Iterator<Item = &'a Finding> + Clone) -> String {
    let counts = Kind::ALL.map(|kind| (kind, findings.clone().filter(|it| it.kind == kind).count()));
    let present = counts.iter().filter(|(_, count)| *count > 0);
    present.map(|(kind, count)| format!("{count} {}", kind.name())).collect::<Vec<_>>().join(", ")
}

/// Says how often a finding leaked under the stacks that are not shown.
fn other_stacks(count: u64) -> Option<String> {
    (count > 0).then(|| format!("{} under other stacks", counted(count, "time")))
}

/// One line for each frame at a location, inlined ones included.
fn frame_lines(location: &Location) -> impl Iterator<Item = String> {
    let frames = location.frames();
    frames.iter().enumerate().map(move |(depth, frame)| {
        let place = frame.position().unwrap_or_else(|| location.address());
        let inlined = if depth + 1 < frames.len() { ", inlined" } else { "" };
        frame.function.as_ref().map_or(place.clone(), |function| format!("{function} ({place}{inlined})"))
    })
}

fn stack_lines(location: &Location, calls: &[Rc<Location>]) -> Vec<String> {
    frame_lines(location).chain(calls.iter().flat_map(|call| frame_lines(call))).collect()
}
