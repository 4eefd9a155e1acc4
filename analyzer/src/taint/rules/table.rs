//! Which rule each mnemonic follows. One that is not listed follows [`Rule::Mix`].

use std::collections::HashMap;
use std::sync::LazyLock;

use iced_x86::Mnemonic;

use super::shuffle::Shuffle;
use crate::taint::summary::StringKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Every output depends on every input.
    Mix,
    /// `Mix`, and the exception flags in MXCSR are an output too.
    Float,
    Nothing,
    Nop,
    Prefetch,
    /// The last operand, cut or zero-extended.
    Move,
    SignExtend,
    ReverseBytes,
    Exchange,
    ConditionalMove,
    /// Each byte depends on the same byte of the inputs.
    Bitwise,
    /// Each byte depends on the same and the less significant bytes of the inputs.
    Arithmetic,
    LoadAddress,
    Shift(Shift),
    BitTest,
    Translate,
    Push,
    Pop,
    Leave,
    Call,
    Return,
    Jump,
    Syscall,
    Random,
    String(StringKind),
    /// Each lane of so many bytes depends on the same lane of the inputs.
    Lanes(usize),
    /// `Lanes` when the count is an immediate.
    ShiftLanes(usize),
    /// The top bit of each lane of so many bytes.
    MoveMask(usize),
    Shuffle(Shuffle),
    Gather,
    MaskedMove(usize),
    ZeroUpper,
    ZeroAll,
    LoadMxcsr,
    StoreMxcsr,
    SaveState,
    RestoreState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shift {
    Left,
    Right,
    RightSigned,
    RotateLeft,
    RotateRight,
    /// Through the carry flag, or with a second register.
    Other,
}

/// A name also stands for its VEX form, which starts with `v`.
const TABLE: &[(Rule, &str)] = &[
    (Rule::Nothing, "endbr64 pause lfence mfence sfence emms reservednop"),
    (Rule::Nop, "nop"),
    (Rule::Prefetch, "prefetchnta prefetcht0 prefetcht1 prefetcht2 prefetchw clflush clflushopt"),
    (Rule::Move, "mov movzx movnti movd movq movdqa movdqu movaps movapd movups movupd lddqu"),
    (Rule::Move, "movntdq movntdqa movntps movntpd"),
    (Rule::SignExtend, "movsx movsxd"),
    (Rule::ReverseBytes, "bswap movbe"),
    (Rule::Exchange, "xchg"),
    (Rule::ConditionalMove, "cmova cmovae cmovb cmovbe cmove cmovg cmovge cmovl cmovle cmovne"),
    (Rule::ConditionalMove, "cmovno cmovnp cmovns cmovo cmovp cmovs"),
    (Rule::Bitwise, "and andn not or test xor"),
    (Rule::Arithmetic, "adc adcx add adox blsi blsmsk blsr cmp dec imul inc neg sbb sub"),
    (Rule::LoadAddress, "lea"),
    (Rule::Shift(Shift::Left), "shl sal"),
    (Rule::Shift(Shift::Right), "shr"),
    (Rule::Shift(Shift::RightSigned), "sar"),
    (Rule::Shift(Shift::RotateLeft), "rol"),
    (Rule::Shift(Shift::RotateRight), "ror rorx"),
    (Rule::Shift(Shift::Other), "rcl rcr shld shrd"),
    (Rule::BitTest, "bt btc btr bts"),
    (Rule::Translate, "xlatb"),
    (Rule::Push, "push"),
    (Rule::Pop, "pop"),
    (Rule::Leave, "leave"),
    (Rule::Call, "call"),
    (Rule::Return, "ret"),
    (Rule::Jump, "jmp"),
    (Rule::Syscall, "syscall"),
    (Rule::Random, "rdrand rdseed"),
    // `movsd` and `cmpsd` also name SSE instructions; see `rule_for`.
    (Rule::String(StringKind::Move), "movsb movsw movsq"),
    (Rule::String(StringKind::Store), "stosb stosw stosd stosq"),
    (Rule::String(StringKind::Load), "lodsb lodsw lodsd lodsq"),
    (Rule::String(StringKind::Compare), "cmpsb cmpsw cmpsq"),
    (Rule::String(StringKind::Scan), "scasb scasw scasd scasq"),
    (Rule::Lanes(1), "pand pandn por pxor andps andpd andnps andnpd orps orpd xorps xorpd"),
    (Rule::Lanes(1), "paddb paddsb paddusb psubb psubsb psubusb pcmpeqb pcmpgtb pavgb pabsb psignb"),
    (Rule::Lanes(1), "pminub pminsb pmaxub pmaxsb vpblendvb"),
    (Rule::Lanes(2), "paddw paddsw paddusw psubw psubsw psubusw pcmpeqw pcmpgtw pavgw pabsw psignw"),
    (Rule::Lanes(2), "pminuw pminsw pmaxuw pmaxsw pmullw pmulhw pmulhuw pmulhrsw pmaddubsw"),
    (Rule::Lanes(4), "paddd psubd pcmpeqd pcmpgtd pabsd psignd pminud pminsd pmaxud pmaxsd pmulld"),
    (Rule::Lanes(4), "pmaddwd vpsllvd vpsrlvd vpsravd vblendvps"),
    (Rule::Lanes(8), "paddq psubq pcmpeqq pcmpgtq pmuludq pmuldq psadbw vpsllvq vpsrlvq vblendvpd"),
    (Rule::Lanes(16), "aesenc aesenclast aesdec aesdeclast aesimc aeskeygenassist pclmulqdq pshufb"),
    (Rule::Lanes(16), "packsswb packssdw packuswb packusdw phaddw phaddd phsubw phsubd vpermilps vpermilpd"),
    (Rule::ShiftLanes(2), "psllw psrlw psraw"),
    (Rule::ShiftLanes(4), "pslld psrld psrad"),
    (Rule::ShiftLanes(8), "psllq psrlq"),
    (Rule::MoveMask(1), "pmovmskb"),
    (Rule::MoveMask(4), "movmskps"),
    (Rule::MoveMask(8), "movmskpd"),
    (Rule::Shuffle(Shuffle::UnpackLow(1)), "punpcklbw"),
    (Rule::Shuffle(Shuffle::UnpackLow(2)), "punpcklwd"),
    (Rule::Shuffle(Shuffle::UnpackLow(4)), "punpckldq unpcklps"),
    (Rule::Shuffle(Shuffle::UnpackLow(8)), "punpcklqdq unpcklpd movlhps movddup"),
    (Rule::Shuffle(Shuffle::UnpackHigh(1)), "punpckhbw"),
    (Rule::Shuffle(Shuffle::UnpackHigh(2)), "punpckhwd"),
    (Rule::Shuffle(Shuffle::UnpackHigh(4)), "punpckhdq unpckhps"),
    (Rule::Shuffle(Shuffle::UnpackHigh(8)), "punpckhqdq unpckhpd"),
    (Rule::Shuffle(Shuffle::HighToLow), "movhlps"),
    (Rule::Shuffle(Shuffle::Pick { element: 2, from: 0 }), "pshuflw"),
    (Rule::Shuffle(Shuffle::Pick { element: 2, from: 8 }), "pshufhw"),
    (Rule::Shuffle(Shuffle::Pick { element: 4, from: 0 }), "pshufd shufps"),
    (Rule::Shuffle(Shuffle::Pick { element: 8, from: 0 }), "vpermq vpermpd"),
    (Rule::Shuffle(Shuffle::PickDoubles), "shufpd"),
    (Rule::Shuffle(Shuffle::PickHalves), "vperm2i128 vperm2f128"),
    (Rule::Shuffle(Shuffle::Align), "palignr"),
    (Rule::Shuffle(Shuffle::BytesLeft), "pslldq"),
    (Rule::Shuffle(Shuffle::BytesRight), "psrldq"),
    (Rule::Shuffle(Shuffle::Blend(2)), "pblendw"),
    (Rule::Shuffle(Shuffle::Blend(4)), "vpblendd blendps"),
    (Rule::Shuffle(Shuffle::Blend(8)), "blendpd"),
    (Rule::Shuffle(Shuffle::Insert(1)), "pinsrb"),
    (Rule::Shuffle(Shuffle::Insert(2)), "pinsrw"),
    (Rule::Shuffle(Shuffle::Insert(4)), "pinsrd"),
    (Rule::Shuffle(Shuffle::Insert(8)), "pinsrq"),
    (Rule::Shuffle(Shuffle::Insert(16)), "vinserti128 vinsertf128"),
    (Rule::Shuffle(Shuffle::Extract(1)), "pextrb"),
    (Rule::Shuffle(Shuffle::Extract(2)), "pextrw"),
    (Rule::Shuffle(Shuffle::Extract(4)), "pextrd extractps"),
    (Rule::Shuffle(Shuffle::Extract(8)), "pextrq"),
    (Rule::Shuffle(Shuffle::Extract(16)), "vextracti128 vextractf128"),
    (Rule::Shuffle(Shuffle::MovePart { bytes: 4, at: 0 }), "movss"),
    (Rule::Shuffle(Shuffle::MovePart { bytes: 8, at: 0 }), "movsd movlps movlpd"),
    (Rule::Shuffle(Shuffle::MovePart { bytes: 8, at: 8 }), "movhps movhpd"),
    (Rule::Shuffle(Shuffle::Broadcast(1)), "vpbroadcastb"),
    (Rule::Shuffle(Shuffle::Broadcast(2)), "vpbroadcastw"),
    (Rule::Shuffle(Shuffle::Broadcast(4)), "vpbroadcastd vbroadcastss"),
    (Rule::Shuffle(Shuffle::Broadcast(8)), "vpbroadcastq vbroadcastsd"),
    (Rule::Shuffle(Shuffle::Broadcast(16)), "vbroadcasti128 vbroadcastf128"),
    (Rule::Shuffle(Shuffle::Widen { from: 1, to: 2 }), "pmovzxbw"),
    (Rule::Shuffle(Shuffle::Widen { from: 1, to: 4 }), "pmovzxbd"),
    (Rule::Shuffle(Shuffle::Widen { from: 1, to: 8 }), "pmovzxbq"),
    (Rule::Shuffle(Shuffle::Widen { from: 2, to: 4 }), "pmovzxwd"),
    (Rule::Shuffle(Shuffle::Widen { from: 2, to: 8 }), "pmovzxwq"),
    (Rule::Shuffle(Shuffle::Widen { from: 4, to: 8 }), "pmovzxdq"),
    (Rule::Gather, "vpgatherdd vpgatherdq vpgatherqd vpgatherqq vgatherdps vgatherdpd vgatherqps vgatherqpd"),
    (Rule::MaskedMove(1), "maskmovdqu"),
    (Rule::MaskedMove(4), "vpmaskmovd vmaskmovps"),
    (Rule::MaskedMove(8), "vpmaskmovq vmaskmovpd"),
    (Rule::ZeroUpper, "vzeroupper"),
    (Rule::ZeroAll, "vzeroall"),
    (Rule::LoadMxcsr, "ldmxcsr"),
    (Rule::StoreMxcsr, "stmxcsr"),
    (Rule::SaveState, "fxsave fxsave64 xsave xsave64 xsavec xsavec64 xsaveopt xsaveopt64"),
    (Rule::RestoreState, "fxrstor fxrstor64 xrstor xrstor64"),
];

/// With the same register twice, these give a result that does not depend on it.
const CANCELLING: &str = "xor sub sbb cmp andn pxor xorps xorpd pandn andnps andnpd psubb psubw psubd psubq \
                          psubsb psubsw psubusb psubusw pcmpeqb pcmpeqw pcmpeqd pcmpeqq pcmpgtb pcmpgtw \
                          pcmpgtd pcmpgtq";

/// How long these take depends on their operands.
const VARIABLE_LATENCY: &str = "div idiv divss divsd divps divpd sqrtss sqrtsd sqrtps sqrtpd fdiv fdivp fdivr \
                                fdivrp fidiv fidivr fprem fprem1 fsqrt";

#[derive(Clone, Copy)]
pub struct Row {
    pub rule: Rule,
    pub cancels: bool,
    pub has_variable_latency: bool,
}

pub fn row(mnemonic: Mnemonic) -> Row {
    static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| {
        let rules: HashMap<&str, Rule> =
            TABLE.iter().flat_map(|&(rule, names)| names.split(' ').map(move |name| (name, rule))).collect();
        let row_for = |mnemonic| {
            let name = name_of(mnemonic);
            let legacy = name.strip_prefix('v').unwrap_or(&name);
            let is_float = legacy.starts_with("cvt")
                || !legacy.starts_with('p')
                    && ["ps", "pd", "ss", "sd"].iter().any(|end| legacy.ends_with(end));
            let listed = rules.get(name.as_str()).or(rules.get(legacy)).copied();
            Row {
                rule: listed.unwrap_or(if is_float { Rule::Float } else { Rule::Mix }),
                cancels: CANCELLING.split(' ').any(|it| it == legacy),
                has_variable_latency: VARIABLE_LATENCY.split(' ').any(|it| it == legacy),
            }
        };
        Mnemonic::values().map(row_for).collect()
    });
    ROWS[mnemonic as usize]
}

fn name_of(mnemonic: Mnemonic) -> String {
    format!("{mnemonic:?}").to_lowercase()
}

#[test]
fn every_name_is_a_mnemonic_with_one_rule() {
    let mut unused: Vec<String> = Mnemonic::values().map(name_of).collect();
    assert!(
        CANCELLING
            .split(' ')
            .chain(VARIABLE_LATENCY.split(' '))
            .all(|name| unused.iter().any(|it| it == name))
    );
    for name in TABLE.iter().flat_map(|(_, names)| names.split(' ')) {
        let position = unused.iter().position(|it| it == name);
        unused.swap_remove(position.unwrap_or_else(|| panic!("{name} is unknown, or listed twice")));
    }
}
