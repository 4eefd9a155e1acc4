use crate::specimen::Specimen;

/// Whether no other thread can be using what the instruction at `store` writes.
fn is_private(source: &str) -> bool {
    let specimen = Specimen::assemble(source);
    let facts = specimen.facts();
    facts.stack_frames[facts.function("store")].is_private(&facts.graph.instructions[facts.index("store")])
}

#[test]
fn a_frame_is_private_until_its_address_is_taken() {
    let with = |middle| {
        is_private(&format!(
            "function main; sub rsp, 24; store: mov [rsp], rdi; {middle}; add rsp, 24; ret; end main"
        ))
    };
    assert!(with("mov rax, [rsp + 8]"));
    for escape in ["lea rdi, [rsp + 8]", "mov rdi, rsp", "mov [rdi], rsp", "push rsp; pop rdi"] {
        assert!(!with(escape), "{escape}");
    }
}

#[test]
fn rbp_addresses_the_frame_only_where_it_is_a_frame_pointer() {
    let with = |setter| {
        is_private(&format!(
            "function main; push rbp; {setter}; store: mov [rbp - 8], rdi; pop rbp; ret; end main"
        ))
    };
    assert!(with("mov rbp, rsp") && !with("mov rbp, rsi"));
}

#[test]
fn a_frame_escapes_through_a_part_that_was_split_off_its_function() {
    let with = |cold| {
        is_private(&format!(
            "function main; sub rsp, 24; store: mov [rsp], rdi; jz cold; back: add rsp, 24; ret; end main
             function cold; {cold}; jmp back; end cold"
        ))
    };
    assert!(with("xor edi, edi") && !with("mov rdi, rsp"));
}
