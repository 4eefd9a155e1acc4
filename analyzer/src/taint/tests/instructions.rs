//! Draws random instances of each instruction form that iced-x86 knows and this CPU has.

use iced_x86::{
    Code, CpuidFeature, Decoder, DecoderOptions, Encoder, EncodingKind, FlowControl, Instruction,
    MandatoryPrefix, Mnemonic, OpCodeTableKind, OpKind, Register,
};
use rand::Rng;
use rand::rngs::SmallRng;

use super::cpu::{BRANCH_TARGET, Cpu};

fn host_has(feature: CpuidFeature) -> bool {
    use CpuidFeature::*;
    macro_rules! detect {
        ($($feature:ident $name:tt)*) => {
            match feature {
                INTEL8086 | INTEL186 | INTEL286 | INTEL386 | INTEL486 | X64 | CMOV | CX8 | FPU | FPU287 | FPU387
                | MMX | MULTIBYTENOP | PAUSE | CLFSH | CET_IBT => true,
                $($feature => is_x86_feature_detected!($name),)*
                _ => false,
            }
        };
    }
    detect!(SSE "sse" SSE2 "sse2" SSE3 "sse3" SSSE3 "ssse3" SSE4_1 "sse4.1" SSE4_2 "sse4.2" SSE4A "sse4a" AVX "avx"
        AVX2 "avx2" FMA "fma" F16C "f16c" AES "aes" PCLMULQDQ "pclmulqdq" SHA "sha" BMI1 "bmi1" BMI2 "bmi2" ADX "adx"
        LZCNT "lzcnt" POPCNT "popcnt" MOVBE "movbe" CMPXCHG16B "cmpxchg16b" FXSR "fxsr" XSAVE "xsave"
        XSAVEC "xsavec" XSAVEOPT "xsaveopt" VAES "vaes" VPCLMULQDQ "vpclmulqdq" GFNI "gfni"
        AVX512F "avx512f" AVX512CD "avx512cd" AVX512BW "avx512bw" AVX512DQ "avx512dq" AVX512VL "avx512vl"
        AVX512_IFMA "avx512ifma" AVX512_VBMI "avx512vbmi" AVX512_VBMI2 "avx512vbmi2" AVX512_VNNI "avx512vnni"
        AVX512_BITALG "avx512bitalg" AVX512_VPOPCNTDQ "avx512vpopcntdq")
}

/// Why a form that exists in 64-bit mode is not tested.
pub fn reason_to_skip(code: Code) -> Option<&'static str> {
    use Mnemonic::*;
    let form = code.op_code();
    Some(match code.mnemonic() {
        _ if !matches!(code.encoding(), EncodingKind::Legacy | EncodingKind::VEX | EncodingKind::EVEX) => {
            "hidden by CPUID, or obsolete"
        }
        _ if !code.cpuid_features().iter().all(|&it| host_has(it)) => {
            "absent from this CPU, or a system feature"
        }
        _ if form.is_privileged() || form.is_input_output() => "privileged",
        _ if !matches!(code.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch) => {
            "leaves the probe"
        }
        _ if code.flow_control() != FlowControl::Next && form.operand_size() == 16 => "leaves the probe",
        _ if form.fwait() => "two instructions",
        Lar | Lsl | Verr | Verw | Sgdt | Sidt | Sldt | Smsw | Str | Xgetbv => "reads system state",
        Lfs | Lgs | Lss | Popf | Popfq => "would break the probe",
        _ if format!("{code:?}").contains("Sreg")
            || ["_FS", "_GS"].iter().any(|it| format!("{code:?}").ends_with(it)) =>
        {
            "would break the probe"
        }
        _ if code == Code::Bswap_r16 => "has an undefined result",
        _ => return None,
    })
}

/// The form's opcode among random prefixes and operand bytes. Often it decodes as another form.
fn draw_bytes(code: Code, random: &mut SmallRng) -> Vec<u8> {
    let form = code.op_code();
    let (table, escape): (u8, &[u8]) = match form.table() {
        OpCodeTableKind::T0F => (1, &[0x0f]),
        OpCodeTableKind::T0F38 => (2, &[0x0f, 0x38]),
        OpCodeTableKind::T0F3A => (3, &[0x0f, 0x3a]),
        _ => (0, &[]),
    };
    let (packed_prefix, prefix) = match form.mandatory_prefix() {
        MandatoryPrefix::P66 => (1, Some(0x66)),
        MandatoryPrefix::PF3 => (2, Some(0xf3)),
        MandatoryPrefix::PF2 => (3, Some(0xf2)),
        _ => (0, None),
    };
    let mut bytes = Vec::new();
    if code.encoding() == EncodingKind::EVEX {
        let unused_register = if random.random() { [0x78, 8] } else { [0, 0] };
        let mask = if random.random_ratio(1, 3) { 0x18 } else { 0x9f };
        bytes.extend([
            0x62,
            random.random::<u8>() & 0xf0 | table,
            (form.w() as u8) << 7 | random.random::<u8>() & 0x78 | unused_register[0] | 4 | packed_prefix,
            (form.l() as u8) << 5 | random.random::<u8>() & mask | unused_register[1],
        ]);
    } else if code.encoding() == EncodingKind::VEX {
        let unused_register = if random.random() { 0x78 } else { 0 };
        bytes.extend([
            0xc4,
            random.random::<u8>() & 0xe0 | table,
            random.random::<u8>() & !3 | unused_register | packed_prefix,
        ]);
    } else {
        bytes.extend((form.address_size() == 32).then_some(0x67));
        bytes.extend((form.operand_size() == 16).then_some(0x66));
        bytes.extend((form.can_use_lock_prefix() && random.random_ratio(1, 8)).then_some(0xf0));
        bytes.extend(
            (code.is_string_instruction() && random.random()).then(|| random.random_range(0xf2..=0xf3)),
        );
        bytes.extend(prefix);
        bytes.extend(random.random::<bool>().then(|| random.random_range(0x40..=0x4f)));
        bytes.extend(escape);
    }
    bytes.extend((form.op_code_len() == 2).then_some((form.op_code() >> 8) as u8));
    // Some opcodes hold a register in their low bits.
    bytes.push(form.op_code() as u8 | if random.random() { random.random_range(0..8) } else { 0 });
    let mut operands: [u8; 11] = random.random();
    match random.random_range(0..8) {
        0 => operands[0] = 0xc0 | (9 * random.random_range(0..8)),
        1 | 2 => operands[0] |= 0xc0,
        _ => {}
    }
    // Small immediates are the interesting counts and selectors.
    if random.random() {
        operands[1..].iter_mut().for_each(|byte| *byte %= 34);
    }
    bytes.extend(operands);
    bytes
}

/// An instance of the form and its encoding. Any memory operand can be aimed at the test's memory.
pub fn draw(code: Code, cpu: &Cpu, random: &mut SmallRng) -> Option<(Instruction, Vec<u8>)> {
    let decode =
        |bytes: &[u8]| Decoder::with_ip(64, bytes, cpu.code_address(), DecoderOptions::NONE).decode();
    (0..5000).find_map(|_| {
        let mut instruction = Some(decode(&draw_bytes(code, random))).filter(|it| it.code() == code)?;
        if instruction.op_kinds().any(|kind| kind == OpKind::Memory) && code != Code::Xlat_m8 {
            let base = instruction.memory_base();
            if base == Register::None && instruction.memory_displ_size() == 8 && instruction.len() > 8 {
                instruction.set_memory_displacement64(cpu.memory_address() + 256);
            } else if !base.is_gpr64() || base == instruction.memory_index() {
                return None;
            }
        }
        if code.flow_control() == FlowControl::ConditionalBranch {
            instruction.set_near_branch64(cpu.code_address() + BRANCH_TARGET);
        }
        let mut encoder = Encoder::new(64);
        encoder.encode(&instruction, cpu.code_address()).ok()?;
        let bytes = encoder.take_buffer();
        Some((decode(&bytes), bytes))
    })
}
