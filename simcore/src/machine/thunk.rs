//! Runs one guest instruction on the host: a generated function loads its registers from the
//! [`Cpu`], runs it with its memory operand redirected, and stores what it wrote.

use std::io;

use iced_x86::{
    Code, Encoder, EncodingKind, IcedError, Instruction, InstructionInfoFactory, MemoryOperand, OpAccess,
    OpKind, Register,
};
use rustc_hash::FxHashMap;

use super::cpu::{Cpu, word, word_of};

const ARENA_BYTES: usize = 256 << 20;
const CALLEE_SAVED: [Register; 6] =
    [Register::RBX, Register::RBP, Register::R12, Register::R13, Register::R14, Register::R15];

/// Valid as long as the [`Thunks`] that made it.
#[derive(Clone, Copy)]
pub struct Thunk(unsafe extern "sysv64" fn(*mut Cpu));

impl Thunk {
    /// # Safety
    /// Its [`Thunks`] must be alive, and the registers such that the instruction neither faults
    /// nor reaches beyond the operand buffer.
    #[inline]
    pub unsafe fn run(self, cpu: &mut Cpu) {
        // SAFETY: beyond that, the code touches only `cpu` and keeps the calling convention.
        unsafe { (self.0)(cpu) }
    }
}

/// The floating-point state that an instruction uses.
#[derive(Clone, Copy, PartialEq)]
pub enum FloatState {
    None,
    Mxcsr,
    X87,
}

pub struct Thunks {
    /// Two views of the same pages, so that none is both writable and executable.
    writable: *mut u8,
    executable: *mut u8,
    used: usize,
    known: FxHashMap<Vec<u8>, Thunk>,
    info: InstructionInfoFactory,
}

pub fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

impl Thunks {
    pub fn new() -> io::Result<Self> {
        let file = super::kernel::anonymous_file()?;
        file.set_len(ARENA_BYTES as u64)?;
        let view = |protection| {
            let fd = std::os::fd::AsRawFd::as_raw_fd(&file);
            // SAFETY: a new mapping at a place of the kernel's choice disturbs nothing.
            let at =
                unsafe { libc::mmap(std::ptr::null_mut(), ARENA_BYTES, protection, libc::MAP_SHARED, fd, 0) };
            if at == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(at.cast()) }
        };
        Ok(Self {
            writable: view(libc::PROT_READ | libc::PROT_WRITE)?,
            executable: view(libc::PROT_READ | libc::PROT_EXEC)?,
            used: 0,
            known: FxHashMap::default(),
            info: InstructionInfoFactory::new(),
        })
    }

    /// The instruction must be computational: no branch, and no memory but one explicit operand.
    pub fn compile(&mut self, instruction: &Instruction, float: FloatState) -> Option<Thunk> {
        let code = self.assemble(*instruction, float)?;
        if let Some(&thunk) = self.known.get(&code) {
            return Some(thunk);
        }
        if self.used + code.len() > ARENA_BYTES {
            return None;
        }
        // SAFETY: the bytes fit in the unused part of the arena, and are a whole function.
        let thunk = unsafe {
            self.writable.add(self.used).copy_from_nonoverlapping(code.as_ptr(), code.len());
            Thunk(std::mem::transmute::<*mut u8, unsafe extern "sysv64" fn(*mut Cpu)>(
                self.executable.add(self.used),
            ))
        };
        self.used += code.len().next_multiple_of(16);
        self.known.insert(code, thunk);
        Some(thunk)
    }

    fn assemble(&mut self, mut instruction: Instruction, float: FloatState) -> Option<Vec<u8>> {
        let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        if has_memory {
            detach_memory_operand(&mut instruction);
        }
        let mut used: Vec<(Register, bool)> = Vec::new();
        for it in self.info.info(&instruction).used_registers() {
            let register = it.register().full_register();
            match used.iter_mut().find(|(known, _)| *known == register) {
                Some((_, written)) => *written |= writes(it.access()),
                None => used.push((register, writes(it.access()))),
            }
        }
        // None of the first four needs a REX prefix, which `ah` and its kin forbid.
        let mut spare =
            [Register::RDI, Register::RSI, Register::RBX, Register::RBP, Register::R8, Register::R9]
                .into_iter()
                .filter(|spare| used.iter().all(|(register, _)| register != spare));
        let base = spare.next()?;
        let stack = spare.find(|it| it.number() > Register::RSP.number())?;
        if has_memory {
            instruction.set_memory_base(base);
            instruction.set_memory_displacement64(8 * u64::from(word::OPERAND));
            instruction.set_memory_displ_size(8);
        }
        replace_stack_pointer(&mut instruction, stack);
        Frame { instruction, used, base, stack, float }.emit().ok()
    }
}

impl Drop for Thunks {
    fn drop(&mut self) {
        for view in [self.writable, self.executable] {
            // SAFETY: `new` mapped it, and thunks are not run once their maker is gone.
            unsafe { libc::munmap(view.cast(), ARENA_BYTES) };
        }
    }
}

fn detach_memory_operand(instruction: &mut Instruction) {
    instruction.set_code(match instruction.code() {
        Code::Mov_AL_moffs8 => Code::Mov_r8_rm8,
        Code::Mov_AX_moffs16 => Code::Mov_r16_rm16,
        Code::Mov_EAX_moffs32 => Code::Mov_r32_rm32,
        Code::Mov_RAX_moffs64 => Code::Mov_r64_rm64,
        Code::Mov_moffs8_AL => Code::Mov_rm8_r8,
        Code::Mov_moffs16_AX => Code::Mov_rm16_r16,
        Code::Mov_moffs32_EAX => Code::Mov_rm32_r32,
        Code::Mov_moffs64_RAX => Code::Mov_rm64_r64,
        code => code,
    });
    instruction.set_memory_base(Register::None);
    instruction.set_memory_index(Register::None);
    instruction.set_memory_index_scale(1);
    instruction.set_segment_prefix(Register::None);
    instruction.set_has_lock_prefix(false);
}

fn replace_stack_pointer(instruction: &mut Instruction, with: Register) {
    for operand in 0..instruction.op_count() {
        let register = instruction.op_register(operand);
        if instruction.op_kind(operand) == OpKind::Register && register.full_register() == Register::RSP {
            // Each size lists its registers in the same order from the stack pointer on.
            instruction.set_op_register(operand, register + (with.number() - Register::RSP.number()) as u32);
        }
    }
}

/// The code around one instruction.
struct Frame {
    instruction: Instruction,
    /// Each register, and whether it is written.
    used: Vec<(Register, bool)>,
    /// Points at the `Cpu`.
    base: Register,
    /// Holds the guest's `rsp`.
    stack: Register,
    float: FloatState,
}

impl Frame {
    fn at(&self, word: u8) -> MemoryOperand {
        MemoryOperand::with_base_displ(self.base, 8 * i64::from(word))
    }

    fn host(&self, register: Register) -> Register {
        if register == Register::RSP { self.stack } else { register }
    }

    fn is_wide(&self) -> bool {
        (0..self.instruction.op_count()).any(|operand| self.instruction.op_register(operand).is_ymm())
    }

    fn emit(&self) -> Result<Vec<u8>, IcedError> {
        let touched = self.used.iter().map(|&(register, _)| self.host(register)).chain([self.base]);
        let saved: Vec<_> = touched.filter(|register| CALLEE_SAVED.contains(register)).collect();
        let mut code = Vec::with_capacity(24);
        for &register in &saved {
            code.push(Instruction::with1(Code::Push_r64, register)?);
        }
        if self.base != Register::RDI {
            code.push(Instruction::with2(Code::Mov_r64_rm64, self.base, Register::RDI)?);
        }
        self.load(&mut code)?;
        code.push(self.instruction);
        self.store(&mut code)?;
        for &register in saved.iter().rev() {
            code.push(Instruction::with1(Code::Pop_r64, register)?);
        }
        code.push(Instruction::with(Code::Retnq));
        let mut encoder = Encoder::new(64);
        for instruction in &code {
            encoder.encode(instruction, 0)?;
        }
        Ok(encoder.take_buffer())
    }

    fn load(&self, code: &mut Vec<Instruction>) -> Result<(), IcedError> {
        match self.float {
            FloatState::None => {}
            FloatState::Mxcsr => code.push(Instruction::with1(Code::VEX_Vldmxcsr_m32, self.at(word::MXCSR))?),
            FloatState::X87 => code.push(Instruction::with1(Code::Fxrstor64_m512byte, self.at(word::X87))?),
        }
        if self.instruction.rflags_read() | self.instruction.rflags_modified() != 0 {
            code.push(Instruction::with2(Code::Movzx_r32_rm16, Register::EAX, self.at(word::FLAGS))?);
            code.push(Instruction::with2(Code::Add_AL_imm8, Register::AL, 0x7f)?);
            code.push(Instruction::with(Code::Sahf));
        }
        // Outputs are loaded too, as many are written in part or only sometimes.
        for &(register, _) in &self.used {
            let (from, number) = (self.at(word_of(register)), register.number() as u32);
            if register.is_gpr() {
                code.push(Instruction::with2(Code::Mov_r64_rm64, self.host(register), from)?);
            } else if register.is_zmm() && self.is_wide() {
                code.push(Instruction::with2(Code::VEX_Vmovdqa_ymm_ymmm256, Register::YMM0 + number, from)?);
            } else if register.is_zmm() {
                code.push(Instruction::with2(Code::VEX_Vmovdqa_xmm_xmmm128, Register::XMM0 + number, from)?);
            }
        }
        Ok(())
    }

    fn store(&self, code: &mut Vec<Instruction>) -> Result<(), IcedError> {
        for &(register, _) in self.used.iter().filter(|(_, written)| *written) {
            let (to, number) = (self.at(word_of(register)), register.number() as u32);
            if register.is_gpr() {
                code.push(Instruction::with2(Code::Mov_rm64_r64, to, self.host(register))?);
            } else if register.is_zmm() && self.instruction.encoding() == EncodingKind::VEX {
                code.push(Instruction::with2(Code::VEX_Vmovdqa_ymmm256_ymm, to, Register::YMM0 + number)?);
            } else if register.is_zmm() {
                code.push(Instruction::with2(Code::VEX_Vmovdqa_xmmm128_xmm, to, Register::XMM0 + number)?);
            }
        }
        if self.instruction.rflags_modified() != 0 {
            code.push(Instruction::with(Code::Lahf));
            code.push(Instruction::with1(Code::Seto_rm8, Register::AL)?);
            code.push(Instruction::with2(Code::Movzx_r32_rm16, Register::EAX, Register::AX)?);
            code.push(Instruction::with2(Code::Mov_rm64_r64, self.at(word::FLAGS), Register::RAX)?);
        }
        match self.float {
            FloatState::None => {}
            FloatState::Mxcsr => code.push(Instruction::with1(Code::VEX_Vstmxcsr_m32, self.at(word::MXCSR))?),
            FloatState::X87 => {
                code.push(Instruction::with1(Code::Fxsave64_m512byte, self.at(word::X87))?);
                code.push(Instruction::with(Code::Fninit));
                // The saved instruction and data pointers are the host's, and vary between runs.
                code.push(Instruction::with2(Code::Mov_rm64_imm32, self.at(word::X87 + 1), 0)?);
                code.push(Instruction::with2(Code::Mov_rm64_imm32, self.at(word::X87 + 2), 0)?);
            }
        }
        if self.float != FloatState::None {
            code.push(Instruction::with1(Code::VEX_Vldmxcsr_m32, self.at(word::HOST_MXCSR))?);
        }
        if self.is_wide() {
            code.push(Instruction::with(Code::VEX_Vzeroupper));
        }
        Ok(())
    }
}
