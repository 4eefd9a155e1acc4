use crate::facts::{Exit, loops};
use crate::specimen::Specimen;

#[test]
fn code_is_found_through_calls_pointers_and_gaps() {
    let specimen = Specimen::assemble(
        "function main; call called; lea rax, [rip + taken]; ret; end main
         called: mov eax, 1; ret
         taken: mov eax, 2; ret
         in_data: mov eax, 3; ret
         .p2align 4
         unreferenced: mov eax, 4; ret
         .data; .quad in_data",
    );
    let facts = specimen.facts();
    let is_pointed_to = |label| facts.graph.blocks[facts.block(label)].is_pointed_to;
    assert_eq!(["called", "taken", "in_data", "unreferenced"].map(is_pointed_to), [false, true, true, false]);
    assert_eq!(facts.graph.blocks[facts.block("main")].exit, Exit::Call(Some(facts.block("called"))));
}

#[test]
fn a_table_among_the_code_is_not_taken_for_instructions() {
    let specimen = Specimen::assemble(
        "function main; lea rax, [rip + table]; ret; end main
         .p2align 4
         table: .byte 0x06, 0x07, 0x0e, 0x16; .fill 12, 1, 0
         after: xor eax, eax; ret",
    );
    let facts = specimen.facts();
    assert!(!facts.is_code("table") && facts.is_code("after"));
}

#[test]
fn a_jump_past_a_prefix_gives_two_instructions_that_overlap() {
    let specimen = Specimen::assemble(
        "function main; test edi, edi; jz bare; locked: .byte 0xf0; bare: inc dword ptr [rsi]; ret; end main",
    );
    let facts = specimen.facts();
    let [locked, bare] = ["locked", "bare"].map(|label| facts.graph.instructions[facts.index(label)]);
    assert!(locked.has_lock_prefix() && !bare.has_lock_prefix());
    assert_eq!(locked.next_ip(), bare.next_ip());
}

#[test]
fn every_case_of_a_switch_is_a_target_even_behind_a_no_op() {
    let specimen = Specimen::assemble(
        "function main
         lea rdx, [rip + table]; movsxd rax, dword ptr [rdx + 4 * rdi]; add rax, rdx; dispatch: jmp rax
         first: mov eax, 1; ret
         padded: nop
         second: mov eax, 2; ret
         end main
         function other; xor eax, eax; inside: inc eax; ret; end other
         .section .rodata; table: .long first - table, padded - table",
    );
    let facts = specimen.facts();
    let graph = &facts.graph;
    assert_eq!(graph.blocks[facts.block("dispatch")].exit, Exit::IndirectJump);
    let targets = &graph.functions[facts.function("main")].jump_targets;
    assert!(targets.contains(&facts.block("first")) && targets.contains(&facts.block("second")));
    let is_entrance = |label| graph.entrances().any(|(address, _)| address == facts.address(label));
    assert_eq!(["first", "padded", "inside"].map(is_entrance), [true, true, false]);
}

#[test]
fn a_return_to_a_pushed_address_is_a_jump() {
    let specimen = Specimen::assemble(
        "function thunk; push rdi; ret; end thunk
         function plain; push rbx; pop rbx; ret; end plain",
    );
    let facts = specimen.facts();
    let exit = |label| facts.graph.blocks[facts.block(label)].exit;
    assert_eq!([exit("thunk"), exit("plain")], [Exit::ReturnAsJump, Exit::Return]);
}

#[test]
fn only_loops_without_calls_are_listed() {
    let specimen = Specimen::assemble(
        "function main
         head: test dil, 1; jz latch; side: inc eax; latch: dec edi; jnz head
         calling: call main; dec esi; jnz calling; ret
         end main",
    );
    let facts = specimen.facts();
    let mut found = loops(&facts.graph, 0..facts.graph.blocks.len());
    found.iter_mut().for_each(|blocks| blocks.sort_unstable());
    assert_eq!(found, [["head", "side", "latch"].map(|label| facts.block(label))]);
}
