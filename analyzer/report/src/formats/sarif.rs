//! The report as a SARIF 2.1.0 log, for code-scanning services.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tacit_profile::{Kind, sha256_hex};

use super::other_stacks;
use crate::model::{Finding, Frame, Location, Part, Report};
use tacit_output::{counted, printable};

const SCHEMA: &str =
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";
const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
const SOURCE_ROOT: &str = "SRCROOT";
/// GitHub shows no more results of a run, and refuses a file of over 10 MB, compressed.
const MAX_RESULTS: usize = 5000;
const MAX_BYTES_OF_RESULTS: usize = 9_000_000;
/// With these, a result stays below GitHub's 1,000 locations.
const MAX_STACKS: usize = 8;
const MAX_FRAMES: usize = 100;

pub fn log(report: &Report) -> Value {
    let root = std::env::current_dir().unwrap_or_else(|_| PathBuf::from("/"));
    let notes = report.notes.iter().map(|note| json!({"level": "note", "message": message(note)}));
    let onsets = report.onsets.iter().map(|onset| {
        let place = location(&onset.location, &onset.location.source, &root);
        json!({"level": "note", "message": message(&onset.sentence()), "locations": [place]})
    });
    let results = results(&report.findings, &root);
    let left_out = Some(report.findings.len() - results.len()).filter(|&count| count > 0).map(|count| {
        format!(
            "Left out, to stay within GitHub's limits: the last {}. The JSON report has all.",
            counted(count as u64, "finding")
        )
    });
    let warnings = report
        .warnings()
        .into_iter()
        .chain(left_out)
        .map(|it| json!({"level": "warning", "message": message(&it)}));
    json!({
        "$schema": SCHEMA,
        "version": "2.1.0",
        "runs": [{
            "tool": {"driver": {"name": "tacit", "version": env!("CARGO_PKG_VERSION"), "rules": Kind::ALL.map(rule)}},
            "originalUriBaseIds": {SOURCE_ROOT: {"uri": format!("file://{}", encode(&root.join("")))}},
            "invocations": [{
                "executionSuccessful": true,
                "toolExecutionNotifications": Vec::from_iter(warnings.chain(onsets).chain(notes)),
            }],
            "results": results,
        }],
    })
}

/// As many as fit, with the timing leaks first.
fn results(findings: &[Finding], root: &Path) -> Vec<Value> {
    let mut identified = Vec::from_iter(findings.iter().zip(identities(findings)));
    identified.sort_by_key(|(finding, _)| !finding.is_timing());
    let mut bytes = 0;
    let results =
        identified.into_iter().take(MAX_RESULTS).map(|(finding, identity)| result(finding, identity, root));
    let fitting = results.take_while(|result| {
        bytes += result.to_string().len();
        bytes <= MAX_BYTES_OF_RESULTS
    });
    fitting.collect()
}

fn rule(kind: Kind) -> Value {
    let (name, description) = match kind {
        Kind::Branch => ("SecretBranch", "A branch's direction or target depends on a secret."),
        Kind::Address => ("SecretAddress", "The address of a memory access depends on a secret."),
        Kind::Latency => ("SecretLatency", "An instruction of variable latency has a secret operand."),
        Kind::Collision => ("SecretCollision", "A secret write can repeat its 16-byte block's ciphertext."),
    };
    json!({
        "id": kind.name(),
        "name": name,
        "shortDescription": {"text": description},
        "fullDescription": {"text": description},
        "help": {"text": "Each result names its secret, its callers, and the change that removes it."},
        "properties": {"tags": ["security", "side-channel"]},
    })
}

/// For each finding, a hash of its kind, function and position among its like. It holds no address.
fn identities(findings: &[Finding]) -> Vec<String> {
    let mut by_offset: Vec<usize> = (0..findings.len()).collect();
    by_offset.sort_by_key(|&index| findings[index].location.offset);
    let (mut identities, mut seen) = (vec![String::new(); findings.len()], HashMap::new());
    for index in by_offset {
        let finding = &findings[index];
        let key = (finding.kind, finding.location.module.split(".so.").next(), finding.function());
        let position: &mut u64 = seen.entry(key).or_default();
        *position += 1;
        identities[index] = sha256_hex(format!("{key:?} {position}").as_bytes());
    }
    identities
}

fn result(finding: &Finding, identity: String, root: &Path) -> Value {
    let level = match finding.part {
        Part::Algorithm if finding.is_timing() => "error",
        Part::Algorithm => "warning",
        Part::Assertion | Part::Parsing => "note",
    };
    let (stacks, others) = finding.leading_stacks(if finding.is_timing() {
        finding.stacks_to_list().min(MAX_STACKS)
    } else {
        1
    });
    let text = format!(
        "In {}, `{}`: {} ({}, from {}). Fix: {}.{}",
        finding.heading(),
        finding.instruction,
        finding.advice.detail,
        counted(finding.count, "time"),
        Vec::from_iter(finding.secrets.iter().map(String::as_str)).join(", "),
        finding.advice.answer(),
        other_stacks(others).map(|others| format!(" Not shown: {others}.")).unwrap_or_default()
    );
    let stacks = stacks.iter().map(|stack| {
        let frames = finding.frames(stack).take(MAX_FRAMES);
        let frames = frames
            .map(|(place, frame)| json!({"module": place.module, "location": location(place, frame, root)}));
        json!({"message": message(&counted(stack.count, "time")), "frames": Vec::from_iter(frames)})
    });
    let mut result = json!({
        "ruleId": finding.kind.name(),
        "ruleIndex": finding.kind as usize,
        "level": level,
        "message": message(&text),
        "locations": [location(&finding.location, &finding.location.source, root)],
        "occurrenceCount": finding.count.clamp(1, i32::MAX as u64),
        "partialFingerprints": {"tacitSite/v1": identity, "primaryLocationLineHash": format!("{}:1", &identity[..16])},
        "properties": {"part": finding.part, "secrets": finding.secrets, "defense": finding.advice.defense,
                       "repair": finding.advice.repair},
    });
    // The schema wants them distinct, and `main` has only the one.
    let mut stacks = Vec::from_iter(stacks);
    stacks.dedup();
    result["stacks"] = stacks.into();
    result
}

fn location(place: &Location, frame: &Frame, root: &Path) -> Value {
    let file = Path::new(frame.file.as_ref().unwrap_or(&place.module_paths[0]));
    let artifact = match file.strip_prefix(root) {
        Ok(relative) => json!({"uri": encode(relative), "uriBaseId": SOURCE_ROOT}),
        Err(_) if file.is_absolute() => json!({"uri": format!("file://{}", encode(file))}),
        Err(_) => json!({"uri": encode(file)}),
    };
    let address = json!({"absoluteAddress": place.offset, "fullyQualifiedName": place.address()});
    let mut location = json!({"physicalLocation": {"artifactLocation": artifact, "address": address}});
    if let (Some(_), Some(line)) = (&frame.file, frame.line) {
        location["physicalLocation"]["region"] = json!({"startLine": line});
    }
    if let Some(function) = &frame.function {
        location["logicalLocations"] = json!([{"name": function, "kind": "function"}]);
    }
    location
}

fn encode(path: &Path) -> String {
    utf8_percent_encode(&path.to_string_lossy(), ESCAPED_IN_PATHS).to_string()
}

/// Even a plain SARIF message has syntax: brackets make links, and braces make placeholders.
fn message(text: &str) -> Value {
    let mut escaped = String::new();
    for it in printable(text).chars() {
        match it {
            '[' | ']' | '\\' => escaped.push('\\'),
            '{' | '}' => escaped.push(it),
            _ => {}
        }
        escaped.push(it);
    }
    json!({"text": escaped})
}
