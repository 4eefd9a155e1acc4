use tacit_profile::Module as Trained;

use super::Freshness::{Always, AsSource, Public, WhileAlone};
use super::{Freshness, Knowledge, Plan, Prelude};
use crate::facts::{Facts, Vector};
use crate::specimen::Specimen;

fn knowing(trained: &Trained) -> Knowledge<'_> {
    Knowledge { trained, saw_secrets: true, may_start_threads: false, copies_follow_source: false }
}

fn freshness<const N: usize>(facts: &Facts, plan: &Plan, labels: [&str; N]) -> [Freshness; N] {
    labels.map(|label| plan.actions[facts.index(label)].freshness)
}

const SIGNER: &str = "
    function sign
    save: push rbx
    secret: mov [rdi], rax
    counter: mov [rsi], rcx
    jz done
    untrained: mov [rdx], rax
    spill: mov [rsp - 8], rax
    done: pop rbx; ret
    end sign
    function log; message: mov [rdi], rsi; ret; end log";

#[test]
fn a_store_is_fresh_if_training_saw_a_secret_there_or_never_ran_it() {
    let specimen = Specimen::assemble(SIGNER);
    let facts = specimen.facts();
    let trained = facts.training(&["sign", "done", "log"], &["secret"]);
    let plan = Plan::new(&facts, knowing(&trained), false, true);
    assert_eq!(freshness(&facts, &plan, ["secret", "counter", "message"]), [Always, Public, Public]);
    assert_eq!(freshness(&facts, &plan, ["save", "spill", "untrained"]), [Always, Always, WhileAlone]);
    assert_eq!((plan.presumed, plan.racing_stores()), (3, 1));
}

#[test]
fn a_word_that_is_used_atomically_changes_its_mask_only_while_alone() {
    let specimen = Specimen::assemble(SIGNER);
    let facts = specimen.facts();
    let mut trained = facts.training(&["sign"], &["secret"]);
    trained.atomic_stores = ["secret", "counter"].map(|label| facts.address(label)).into();
    let plan = Plan::new(&facts, knowing(&trained), true, true);
    assert_eq!(freshness(&facts, &plan, ["secret", "counter", "message"]), [WhileAlone, Public, WhileAlone]);
    assert_eq!(plan.racing_stores(), 0);
}

#[test]
fn only_constants_are_read_without_decoding() {
    let specimen = Specimen::assemble(
        "function main
         constant: mov rax, [rip + table]
         variable: mov rax, [rip + total]
         through_pointer: mov rax, [rdi]
         bit_string: bt [rip + table], rsi
         ret; end main
         .section .rodata; table: .quad 1; .data; total: .quad 1",
    );
    let facts = specimen.facts();
    let plan = Plan::new(&facts, knowing(&Trained::default()), false, true);
    let is_plain = |label| plan.actions[facts.index(label)].is_plain;
    assert_eq!(
        ["constant", "variable", "through_pointer", "bit_string"].map(is_plain),
        [true, false, false, false]
    );
}

#[test]
fn one_push_clears_the_slots_of_its_run() {
    let specimen = Specimen::assemble(
        "function main; first: push rbx; mov rbx, rdi; second: push rbp; sub rsp, 8; third: push r12; ud2; end main",
    );
    let facts = specimen.facts();
    let plan = Plan::new(&facts, knowing(&facts.training(&["main"], &[])), false, true);
    let slots = |label| plan.actions[facts.index(label)].slots_to_clear;
    assert_eq!(["first", "second", "third"].map(slots), [Some(2), Some(0), Some(1)]);
}

#[test]
fn every_variant_of_memcpy_follows_its_source_once_one_has_copied_a_secret() {
    let specimen = Specimen::assemble(
        ".globl memcpy; function memcpy
         lea rax, [rip + narrow]; lea rdx, [rip + wide]; cmovz rax, rdx; ret
         end memcpy; .type memcpy, @gnu_indirect_function
         function narrow; mov rax, [rsi]; narrow_store: mov [rdi], rax; ret; end narrow
         function wide; vmovups ymm0, [rsi]; wide_store: vmovups [rdi], ymm0; ret; end wide",
    );
    let facts = specimen.facts();
    let plan = |stores| {
        let trained = facts.training(&["narrow"], stores);
        let knowledge =
            Knowledge { copies_follow_source: true, may_start_threads: true, ..knowing(&trained) };
        Plan::new(&facts, knowledge, false, true)
    };
    assert_eq!(freshness(&facts, &plan(&[]), ["narrow_store", "wide_store"]), [Public; 2]);
    let secret = plan(&["narrow_store"]);
    assert_eq!(freshness(&facts, &secret, ["narrow_store", "wide_store"]), [AsSource; 2]);
    assert!(secret.actions[facts.index("wide")].starts_copy);
}

#[test]
fn the_generator_stays_in_a_register_that_the_code_leaves_alone() {
    let resident = |elsewhere| {
        let specimen = Specimen::assemble(&format!(
            "function main; {elsewhere}; head: mov [rdi], rax; pxor xmm14, xmm14; dec ecx; jnz head; tail: ret; end main"
        ));
        let facts = specimen.facts();
        let plan = Plan::new(&facts, knowing(&facts.training(&["main", "head"], &["head"])), false, true);
        ["head", "tail"].map(|label| plan.generators.registers[facts.block(label)])
    };
    assert_eq!(resident("vpxord zmm31, zmm0, zmm1"), [Some(Vector(15)); 2]);
    assert_eq!(resident("pxor xmm15, xmm15"), [Some(Vector(15)), None]);
}

#[test]
fn a_library_checks_for_the_runtime_before_it_first_runs() {
    let specimen = Specimen::assemble(".globl exported; function exported; ret; end exported");
    let facts = specimen.facts();
    let prelude = |is_program| {
        Plan::new(&facts, knowing(&Trained::default()), false, is_program).actions[facts.index("exported")]
            .prelude
    };
    assert_eq!([prelude(false), prelude(true)], [Some(Prelude::RequireRuntime), None]);
}
