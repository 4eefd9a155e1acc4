use gimli::{BaseAddresses, CfaRule, EhFrame, EhFrameHdr, LittleEndian, Register, RegisterRule};
use gimli::{UnwindContext, UnwindSection};
use tacit_elf::{Image, OriginalAddress};
use tacit_profile::Module as Trained;

use super::{AddressMap, HomeTables, Layout, Settings, link};
use crate::facts::{Facts, Handlers};
use crate::lower::masking::lower;
use crate::options::Options;
use crate::plan::{Knowledge, Plan};
use crate::specimen::Specimen;

/// The masked file, and the map from the original's addresses to its own.
fn masked<'a>(facts: &'a Facts) -> (Vec<u8>, AddressMap<'a>) {
    let knowledge = Knowledge {
        trained: &Trained::default(),
        saw_secrets: true,
        is_for_secrets: false,
        copies_follow_source: false,
    };
    let mut plan = Plan::new(facts, knowledge, true, false);
    let (lowered, homes) =
        (lower(facts, &mut plan, Options::default()), HomeTables::new(&facts.graph, &plan.homes));
    let settings =
        Settings { name: "specimen", source_sha256: &"0".repeat(64), program: None, bind_now: false };
    let layout = Layout::new(&facts.image, &facts.linkage, false, lowered.len as u64).unwrap();
    (
        link(facts, &lowered, &homes, &settings).unwrap().bytes,
        AddressMap::new(&facts.graph, &lowered, layout.code),
    )
}

/// What an unwinder finds for an address.
#[derive(Debug, PartialEq)]
struct Row {
    frame: CfaRule<usize>,
    /// For rbx and rbp.
    saved: [RegisterRule<usize>; 2],
}

/// Searches as libgcc does: through the program header, and the sorted index. Also gives the function's start
/// and its exception table.
fn unwind(image: &Image, address: u64) -> (Row, u64, Option<u64>) {
    let index_at = image.segment(tacit_elf::constants::PT_GNU_EH_FRAME).unwrap().address;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index_at);
    let index = EhFrameHdr::new(image.bytes_from(index_at), LittleEndian).parse(&bases, 8).unwrap();
    let entry_at = index.table().unwrap().lookup(address, &bases).unwrap().direct().unwrap();
    let start = image.loadable().find(|segment| segment.file_range().contains(&entry_at)).unwrap().address;
    let (section, bases) = (EhFrame::new(image.bytes_from(start), LittleEndian), bases.set_eh_frame(start));
    let offset = gimli::EhFrameOffset((entry_at - start) as usize);
    let entry = section.fde_from_offset(&bases, offset, EhFrame::cie_from_offset).unwrap();
    let mut context = UnwindContext::new();
    let row = entry.unwind_info_for_address(&section, &bases, &mut context, address).unwrap();
    let row = Row { frame: row.cfa().clone(), saved: [3, 6].map(|number| row.register(Register(number))) };
    (row, entry.initial_address(), entry.lsda().map(|pointer| pointer.direct().unwrap()))
}

fn copy_of(map: &AddressMap, address: u64) -> u64 {
    map.at_or_after(OriginalAddress::new(address)).unwrap().get()
}

#[test]
fn each_instruction_and_its_copy_unwind_alike() {
    let specimen = Specimen::assemble(
        "function outer
         push rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16
         mov rbp, rsp; .cfi_def_cfa_register rbp
         push rbx; .cfi_offset rbx, -24
         add [rdi], rax; jz late; .cfi_remember_state
         pop rbx; .cfi_restore rbx
         pop rbp; .cfi_def_cfa rsp, 8
         ret
         late: .cfi_restore_state
         call inner; ud2
         end outer
         function inner
         sub rsp, 4000; .cfi_def_cfa_offset 4008
         mov [rsp], rdi; add rsp, 4000; .cfi_def_cfa_offset 8
         ret
         end inner",
    );
    let facts = specimen.facts();
    let (file, map) = masked(&facts);
    let copy = Image::parse_headers(&file).unwrap();
    let mut distinct = Vec::new();
    for address in facts.graph.instructions.iter().map(|instruction| instruction.ip()) {
        let expected = unwind(&facts.image, address).0;
        assert_eq!(unwind(&copy, copy_of(&map, address)).0, expected, "the copy of {address:#x}");
        assert_eq!(unwind(&copy, address).0, expected, "{address:#x}, as a signal handler is shown it");
        if !distinct.contains(&expected) {
            distinct.push(expected);
        }
    }
    assert_eq!(distinct.len(), 6);
}

#[test]
fn an_exception_from_a_copied_call_lands_in_the_copy() {
    let specimen = Specimen::assemble(
        "function main
         .cfi_personality 0x1b, personality; .cfi_lsda 0x1b, table
         mov [rdi], rax
         guarded: call personality
         returned: mov [rdi], rax; ret
         pad: mov [rsi], rax; ret
         end main
         function personality; ret; end personality
         .section .gcc_except_table, \"a\"
         table: .byte 0xff, 0xff, 1, 4; .uleb128 guarded - main, returned - guarded, pad - main, 0",
    );
    let facts = specimen.facts();
    let (file, map) = masked(&facts);
    let copy = Image::parse_headers(&file).unwrap();
    let [guarded, returned] = ["guarded", "returned"].map(|label| copy_of(&map, facts.address(label)));
    let (_, function, table) = unwind(&copy, guarded);
    let sites = Handlers::read(&copy, table.unwrap(), function).unwrap().call_sites;
    assert_eq!(sites.len(), 1);
    assert_eq!(sites[0].range, guarded..returned);
    assert_eq!(sites[0].landing_pad, Some(map.of_block(facts.block("pad")).get()));
}

#[test]
fn a_pointer_to_a_function_leads_to_its_copy_and_other_original_code_traps() {
    const INT3: u8 = 0xcc;
    let specimen = Specimen::assemble(
        ".globl main; function main; mov [rdi], rax; mov [rsi], rax; .nops 32; inside: mov [rdx], rax; ret; end main",
    );
    let facts = specimen.facts();
    let (file, map) = masked(&facts);
    let (copy, main) = (Image::parse_headers(&file).unwrap(), facts.address("main"));
    let trampoline = iced_x86::Decoder::with_ip(64, copy.bytes_from(main), main, 0).decode();
    assert_eq!(trampoline.near_branch64(), map.of_block(facts.block("main")).get());
    assert_eq!(copy.bytes(facts.address("inside"), 1), [INT3]);
}
