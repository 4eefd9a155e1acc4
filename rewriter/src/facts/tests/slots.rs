use crate::facts::{Doors, PrivateFrame};
use crate::specimen::Specimen;

/// The offset and size of each private slot of `main`, from the return address down.
fn slots(body: &str) -> Option<Vec<(i32, u8)>> {
    let specimen = Specimen::assemble(&format!(
        "function start; call main; ret; end start
         function main; {body}; ret; end main
         function other; ret; end other"
    ));
    let facts = specimen.facts();
    let frame = PrivateFrame::of(&facts.graph, &Doors::of(&facts.graph), facts.function("main"))?;
    Some(frame.slots.iter().map(|(slot, _)| (slot.offset, slot.bytes)).collect())
}

fn in_frame(body: &str) -> Option<Vec<(i32, u8)>> {
    slots(&format!("sub rsp, 24; {body}; add rsp, 24"))
}

#[test]
fn saved_registers_and_spills_are_slots() {
    let body =
        "push rbx; sub rsp, 16; mov [rsp + 4], edi; call other; add eax, [rsp + 4]; add rsp, 16; pop rbx";
    assert_eq!(slots(body), Some(vec![(-8, 8), (-20, 4)]));
    let body = "push rbp; mov rbp, rsp; mov [rbp - 8], rdi; mov rax, [rsp - 8]; leave";
    assert_eq!(slots(body), Some(vec![(-8, 8), (-16, 8)]));
}

#[test]
fn nothing_is_proved_of_a_frame_that_escapes_or_has_no_fixed_size() {
    let unruly = [
        "lea rdi, [rsp + 8]",
        "mov rdi, rsp",
        "mov rax, [rsp + 8 * rcx]",
        "sub rsp, rcx; add rsp, rcx",
        "and rsp, -32",
        "jz 1f; push rax; 1: nop",
        "jz 1f; jmp rax; 1: nop",
    ];
    for code in unruly {
        assert_eq!(in_frame(&format!("mov [rsp], rsi; {code}; mov rax, [rsp]")), None, "{code}");
    }
}

#[test]
fn a_slot_is_written_whole_before_every_load() {
    assert_eq!(in_frame("mov [rsp], rsi; movzx eax, byte ptr [rsp]"), Some(vec![(-24, 8)]));
    let unproven = [
        "jz 1f; mov [rsp], rsi; 1: mov rax, [rsp]",
        "mov [rsp], rsi; mov [rsp], edi; mov rax, [rsp]",
        "mov [rsp], rsi; mov eax, [rsp + 4]",
        "mov [rsp], rsi; mov [rsp + 8], rdi; movups xmm0, [rsp]",
        "mov [rsp - 8], rsi; call other; mov rax, [rsp - 8]",
        "mov [rsp - 136], rsi; mov rax, [rsp - 136]",
        // An argument belongs to the caller.
        "mov [rsp + 32], rsi; mov rax, [rsp + 32]",
    ];
    for code in unproven {
        assert_eq!(in_frame(code), Some(Vec::new()), "{code}");
    }
}
