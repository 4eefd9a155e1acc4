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
    /// As `Move`, for only so many bytes.
    MoveLow(usize),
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
    /// Each bit of a vector depends on the same bit of the inputs.
    Logic,
    /// Each lane of so many bytes depends on the same lane of the inputs.
    Lanes(usize),
    /// `Lanes` when the count is an immediate.
    ShiftLanes(usize, Shift),
    /// `Mix`, in which a vector of indices picks elements of so many bytes.
    Permute(usize),
    /// A mask chooses each element of so many bytes from one of two operands.
    Blend(usize),
    /// Each bit of an opmask becomes an element of so many bytes.
    SpreadOpmask(usize),
    /// The top bit of each lane of so many bytes.
    MoveMask(usize),
    Shuffle(Shuffle),
    Gather,
    Scatter,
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
    (Rule::Move, "mov movzx movnti movdqa movdqu movaps movapd movups movupd lddqu"),
    (Rule::Move, "movntdq movntdqa movntps movntpd"),
    (Rule::Move, "vmovdqa32 vmovdqa64 vmovdqu8 vmovdqu16 vmovdqu32 vmovdqu64"),
    (Rule::MoveLow(1), "kmovb"),
    (Rule::MoveLow(2), "kmovw"),
    (Rule::MoveLow(4), "movd kmovd"),
    (Rule::MoveLow(8), "movq kmovq"),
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
    // `movsd` and `cmpsd` also name SSE instructions; see `Builder::rule`.
    (Rule::String(StringKind::Move), "movsb movsw movsq"),
    (Rule::String(StringKind::Store), "stosb stosw stosd stosq"),
    (Rule::String(StringKind::Load), "lodsb lodsw lodsd lodsq"),
    (Rule::String(StringKind::Compare), "cmpsb cmpsw cmpsq"),
    (Rule::String(StringKind::Scan), "scasb scasw scasd scasq"),
    (Rule::Logic, "pand pandn por pxor andps andpd andnps andnpd orps orpd xorps xorpd"),
    (Rule::Logic, "vpandd vpandq vpandnd vpandnq vpord vporq vpxord vpxorq vpternlogd vpternlogq"),
    (Rule::Lanes(1), "paddb paddsb paddusb psubb psubsb psubusb pcmpeqb pcmpgtb pavgb pabsb psignb"),
    (Rule::Lanes(1), "pminub pminsb pmaxub pmaxsb gf2p8mulb vpopcntb vpcmpb vpcmpub vptestmb vptestnmb"),
    (Rule::Lanes(2), "paddw paddsw paddusw psubw psubsw psubusw pcmpeqw pcmpgtw pavgw pabsw psignw"),
    (Rule::Lanes(2), "pminuw pminsw pmaxuw pmaxsw pmullw pmulhw pmulhuw pmulhrsw pmaddubsw"),
    (Rule::Lanes(2), "vpsllvw vpsrlvw vpsravw vpshldw vpshrdw vpshldvw vpshrdvw vpopcntw"),
    (Rule::Lanes(2), "vpcmpw vpcmpuw vptestmw vptestnmw"),
    (Rule::Lanes(4), "paddd psubd pcmpeqd pcmpgtd pabsd psignd pminud pminsd pmaxud pmaxsd pmulld"),
    (Rule::Lanes(4), "pmaddwd vpsllvd vpsrlvd vpsravd vprolvd vprorvd vpshldd vpshrdd vpshldvd vpshrdvd"),
    (
        Rule::Lanes(4),
        "vpopcntd vplzcntd vpcmpd vpcmpud vptestmd vptestnmd vpdpbusd vpdpbusds vpdpwssd vpdpwssds",
    ),
    (Rule::Lanes(8), "paddq psubq pcmpeqq pcmpgtq pmuludq pmuldq psadbw vpsllvq vpsrlvq vpsravq"),
    (
        Rule::Lanes(8),
        "vprolvq vprorvq vpshldq vpshrdq vpshldvq vpshrdvq vpmullq vpmadd52luq vpmadd52huq vpabsq",
    ),
    (Rule::Lanes(8), "vpminuq vpminsq vpmaxuq vpmaxsq vpopcntq vplzcntq vpcmpq vpcmpuq vptestmq vptestnmq"),
    (Rule::Lanes(8), "gf2p8affineqb gf2p8affineinvqb vpmultishiftqb"),
    (Rule::Lanes(16), "aesenc aesenclast aesdec aesdeclast aesimc aeskeygenassist pclmulqdq pshufb"),
    (Rule::Lanes(16), "packsswb packssdw packuswb packusdw phaddw phaddd phsubw phsubd vpermilps vpermilpd"),
    (Rule::ShiftLanes(2, Shift::Left), "psllw"),
    (Rule::ShiftLanes(2, Shift::Right), "psrlw"),
    (Rule::ShiftLanes(2, Shift::RightSigned), "psraw"),
    (Rule::ShiftLanes(4, Shift::Left), "pslld"),
    (Rule::ShiftLanes(4, Shift::Right), "psrld"),
    (Rule::ShiftLanes(4, Shift::RightSigned), "psrad"),
    (Rule::ShiftLanes(4, Shift::RotateLeft), "vprold"),
    (Rule::ShiftLanes(4, Shift::RotateRight), "vprord"),
    (Rule::ShiftLanes(8, Shift::Left), "psllq"),
    (Rule::ShiftLanes(8, Shift::Right), "psrlq"),
    (Rule::ShiftLanes(8, Shift::RightSigned), "vpsraq"),
    (Rule::ShiftLanes(8, Shift::RotateLeft), "vprolq"),
    (Rule::ShiftLanes(8, Shift::RotateRight), "vprorq"),
    (Rule::MoveMask(1), "pmovmskb vpmovb2m"),
    (Rule::MoveMask(2), "vpmovw2m"),
    (Rule::MoveMask(4), "movmskps vpmovd2m"),
    (Rule::MoveMask(8), "movmskpd vpmovq2m"),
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
    (Rule::Shuffle(Shuffle::PickQuarters), "vshufi32x4 vshufi64x2 vshuff32x4 vshuff64x2"),
    (Rule::Shuffle(Shuffle::Align), "palignr"),
    (Rule::Shuffle(Shuffle::AlignElements(4)), "valignd"),
    (Rule::Shuffle(Shuffle::AlignElements(8)), "valignq"),
    (Rule::Shuffle(Shuffle::BytesLeft), "pslldq"),
    (Rule::Shuffle(Shuffle::BytesRight), "psrldq"),
    (Rule::Shuffle(Shuffle::Blend(2)), "pblendw"),
    (Rule::Shuffle(Shuffle::Blend(4)), "vpblendd blendps"),
    (Rule::Shuffle(Shuffle::Blend(8)), "blendpd"),
    (Rule::Shuffle(Shuffle::Insert(1)), "pinsrb"),
    (Rule::Shuffle(Shuffle::Insert(2)), "pinsrw"),
    (Rule::Shuffle(Shuffle::Insert(4)), "pinsrd"),
    (Rule::Shuffle(Shuffle::Insert(8)), "pinsrq"),
    (
        Rule::Shuffle(Shuffle::Insert(16)),
        "vinserti128 vinsertf128 vinserti32x4 vinserti64x2 vinsertf32x4 vinsertf64x2",
    ),
    (Rule::Shuffle(Shuffle::Insert(32)), "vinserti32x8 vinserti64x4 vinsertf32x8 vinsertf64x4"),
    (Rule::Shuffle(Shuffle::Extract(1)), "pextrb"),
    (Rule::Shuffle(Shuffle::Extract(2)), "pextrw"),
    (Rule::Shuffle(Shuffle::Extract(4)), "pextrd extractps"),
    (Rule::Shuffle(Shuffle::Extract(8)), "pextrq"),
    (Rule::Shuffle(Shuffle::Extract(16)), "vextracti128 vextractf128 vextracti32x4 vextracti64x2"),
    (Rule::Shuffle(Shuffle::Extract(16)), "vextractf32x4 vextractf64x2"),
    (Rule::Shuffle(Shuffle::Extract(32)), "vextracti32x8 vextracti64x4 vextractf32x8 vextractf64x4"),
    (Rule::Shuffle(Shuffle::MovePart { bytes: 4, at: 0 }), "movss"),
    (Rule::Shuffle(Shuffle::MovePart { bytes: 8, at: 0 }), "movsd movlps movlpd"),
    (Rule::Shuffle(Shuffle::MovePart { bytes: 8, at: 8 }), "movhps movhpd"),
    (Rule::Shuffle(Shuffle::Broadcast(1)), "vpbroadcastb"),
    (Rule::Shuffle(Shuffle::Broadcast(2)), "vpbroadcastw"),
    (Rule::Shuffle(Shuffle::Broadcast(4)), "vpbroadcastd vbroadcastss"),
    (Rule::Shuffle(Shuffle::Broadcast(8)), "vpbroadcastq vbroadcastsd vbroadcasti32x2"),
    (Rule::Shuffle(Shuffle::Broadcast(16)), "vbroadcasti128 vbroadcastf128 vbroadcasti32x4 vbroadcasti64x2"),
    (Rule::Shuffle(Shuffle::Broadcast(32)), "vbroadcasti32x8 vbroadcasti64x4"),
    (Rule::Shuffle(Shuffle::Widen { from: 1, to: 2 }), "pmovzxbw"),
    (Rule::Shuffle(Shuffle::Widen { from: 1, to: 4 }), "pmovzxbd"),
    (Rule::Shuffle(Shuffle::Widen { from: 1, to: 8 }), "pmovzxbq"),
    (Rule::Shuffle(Shuffle::Widen { from: 2, to: 4 }), "pmovzxwd"),
    (Rule::Shuffle(Shuffle::Widen { from: 2, to: 8 }), "pmovzxwq"),
    (Rule::Shuffle(Shuffle::Widen { from: 4, to: 8 }), "pmovzxdq"),
    (Rule::Shuffle(Shuffle::Narrow { from: 2, to: 1 }), "vpmovwb"),
    (Rule::Shuffle(Shuffle::Narrow { from: 4, to: 1 }), "vpmovdb"),
    (Rule::Shuffle(Shuffle::Narrow { from: 8, to: 1 }), "vpmovqb"),
    (Rule::Shuffle(Shuffle::Narrow { from: 4, to: 2 }), "vpmovdw"),
    (Rule::Shuffle(Shuffle::Narrow { from: 8, to: 2 }), "vpmovqw"),
    (Rule::Shuffle(Shuffle::Narrow { from: 8, to: 4 }), "vpmovqd"),
    (Rule::Permute(1), "vpermb vpermi2b vpermt2b"),
    (Rule::Permute(2), "vpermw vpermi2w vpermt2w"),
    (Rule::Permute(4), "vpermd vpermps vpermi2d vpermt2d"),
    (Rule::Permute(8), "vpermi2q vpermt2q"),
    (Rule::Blend(1), "pblendvb vpblendmb"),
    (Rule::Blend(2), "vpblendmw"),
    (Rule::Blend(4), "blendvps vpblendmd vblendmps"),
    (Rule::Blend(8), "blendvpd vpblendmq vblendmpd"),
    (Rule::SpreadOpmask(1), "vpmovm2b"),
    (Rule::SpreadOpmask(2), "vpmovm2w"),
    (Rule::SpreadOpmask(4), "vpmovm2d"),
    (Rule::SpreadOpmask(8), "vpmovm2q"),
    (
        Rule::Scatter,
        "vpscatterdd vpscatterdq vpscatterqd vpscatterqq vscatterdps vscatterdpd vscatterqps vscatterqpd",
    ),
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
                          pcmpgtd pcmpgtq pxord pxorq pandnd pandnq";

/// How long these take depends on their operands.
const VARIABLE_LATENCY: &str = "div idiv divss divsd divps divpd sqrtss sqrtsd sqrtps sqrtpd fdiv fdivp fdivr \
                                fdivrp fidiv fidivr fprem fprem1 fsqrt";

#[derive(Clone, Copy)]
pub struct Row {
    pub rule: Rule,
    pub cancels: bool,
    pub has_variable_latency: bool,
    /// The bytes of its result that each bit of an opmask stands for. One, if its rule does not ask.
    pub masked_element: u8,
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
                masked_element: listed.map_or(1, |_| masked_element(legacy)),
            }
        };
        Mnemonic::values().map(row_for).collect()
    });
    ROWS[mnemonic as usize]
}

/// The end of a name says it, with a few exceptions.
fn masked_element(name: &str) -> u8 {
    const ENDINGS: &[(u8, &str)] = &[
        (1, "alignr unpcklbw unpckhbw"),
        (2, "unpcklwd unpckhwd u16"),
        (4, "unpckldq unpckhdq ps 32 32x2 32x4 32x8 pbusds pwssds castss pcmpd"),
        (8, "pd ddup 64 64x2 64x4 castsd"),
        (2, "w"),
        (4, "d"),
        (8, "q"),
    ];
    let found = ENDINGS.iter().find(|(_, endings)| endings.split(' ').any(|ending| name.ends_with(ending)));
    found.map_or(1, |&(bytes, _)| bytes)
}

pub fn name_of(mnemonic: Mnemonic) -> String {
    format!("{mnemonic:?}").to_lowercase()
}

#[test]
fn every_name_is_a_mnemonic_with_one_rule() {
    let mut unused: Vec<String> = Mnemonic::values().map(name_of).collect();
    assert!(
        CANCELLING
            .split(' ')
            .chain(VARIABLE_LATENCY.split(' '))
            .all(|name| unused.iter().any(|it| it.trim_start_matches('v') == name))
    );
    for name in TABLE.iter().flat_map(|(_, names)| names.split(' ')) {
        let position = unused.iter().position(|it| it == name);
        unused.swap_remove(position.unwrap_or_else(|| panic!("{name} is unknown, or listed twice")));
    }
}
