//! The functional machine, through its public face.

use std::fs;

use iced_x86::Mnemonic;
use tacit_simcore::{Exit, Program, Stepper};

#[test]
fn a_dynamically_linked_program_runs_and_is_reported_in_order() {
    let output = tempfile::NamedTempFile::new().unwrap();
    let mut program = Program::new("/bin/sh", ["sh", "-c", "echo $((6 * 7)); exit 3"]);
    program.streams[1] = Some(output.reopen().unwrap());
    let mut stepper = Stepper::new(&program, 0).unwrap();
    let mut expected = None;
    while let Some(retired) = stepper.step().unwrap() {
        assert!(expected.is_none_or(|it| it == retired.instruction.ip()));
        if retired.instruction.mnemonic() == Mnemonic::Call {
            assert_eq!(retired.store.unwrap().address, retired.stack_pointer);
        }
        expected = Some(retired.next);
    }
    assert_eq!(stepper.exit(), Some(&Exit::Status(3)));
    assert_eq!(fs::read(output.path()).unwrap(), b"42\n");

    let libc = stepper.modules().iter().find(|it| it.path().ends_with("libc.so.6")).unwrap();
    let entry = stepper.entries_of("getenv").into_iter().find(|it| libc.code.contains(it)).unwrap();
    let site = stepper.site_at(entry);
    assert_eq!((site.offset, site.function.as_deref()), (entry - libc.base, Some("getenv")));
}
