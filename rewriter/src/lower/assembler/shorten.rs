//! Gives nearby jumps their two-byte form. Masked code is large, and often waits for instructions.

use super::{Assembler, Fixup, Heat, Label, Target, nops};

const JMP_NEAR: u8 = 0xe9;
const JMP_SHORT: u8 = 0xeb;
/// From the second byte of a conditional jump's near opcode to its short one.
const NEAR_TO_SHORT: u8 = 0x10;

/// How far each position in the hot code has moved: the end of each change, before and after.
pub struct Moves(Vec<(usize, usize)>);

impl Moves {
    pub fn of(&self, old: usize) -> usize {
        let last = self.0[..self.0.partition_point(|&(end, _)| end <= old)].last();
        last.map_or(old, |&(end, new_end)| old - end + new_end)
    }
}

enum Change {
    Jump { opcode: u8, target: usize },
    Padding { alignment: usize },
}

impl Assembler {
    /// `local` gives the label of each target that lies in this code. Nothing may be emitted afterwards.
    pub fn shorten_jumps(&mut self, local: impl Fn(Target) -> Option<Label>) -> Moves {
        let old = std::mem::take(&mut self.buffers[Heat::Hot as usize]);
        let paddings = std::mem::take(&mut self.paddings);
        let mut changes: Vec<_> = paddings
            .iter()
            .map(|(range, alignment)| (range.clone(), Change::Padding { alignment: *alignment }))
            .collect();
        let mut shorten = |fixup: &Fixup| {
            let label = if let Target::Label(label) = fixup.target { label } else { local(fixup.target)? };
            let ((heat, target), end) = (self.labels[label.0], fixup.instruction_end);
            // Code only shrinks, but padding on the way may grow.
            let first = paddings.partition_point(|(range, _)| range.end < target.min(end));
            let on_the_way = paddings[first..].iter().take_while(|(range, _)| range.start <= target.max(end));
            let growth = || on_the_way.map(|(range, alignment)| alignment - range.len()).sum::<usize>();
            if heat == Heat::Cold || target.abs_diff(end) > 127 || target.abs_diff(end) + growth() > 127 {
                return None;
            }
            let (len, opcode) = match old[fixup.field - 1] {
                JMP_NEAR => (5, JMP_SHORT),
                conditional => (6, conditional - NEAR_TO_SHORT),
            };
            changes.push((end - len..end, Change::Jump { opcode, target }));
            Some(())
        };
        self.fixups
            .retain(|fixup| !(fixup.may_shrink && fixup.heat == Heat::Hot && shorten(fixup).is_some()));
        changes.sort_by_key(|(range, _)| (range.start, range.end));

        let (mut code, mut moves, mut copied) = (Vec::with_capacity(old.len()), Moves(Vec::new()), 0);
        for (range, change) in &changes {
            code.extend(&old[copied..range.start]);
            match *change {
                Change::Jump { opcode, .. } => code.extend([opcode, 0]),
                Change::Padding { alignment } => {
                    code.extend(nops(code.len().next_multiple_of(alignment) - code.len()))
                }
            }
            moves.0.push((range.end, code.len()));
            copied = range.end;
        }
        code.extend(&old[copied..]);
        for ((_, change), &(_, end)) in changes.iter().zip(&moves.0) {
            if let Change::Jump { target, .. } = *change {
                code[end - 1] = moves.of(target).wrapping_sub(end) as u8;
            }
        }

        self.buffers[Heat::Hot as usize] = code;
        for fixup in self.fixups.iter_mut().filter(|fixup| fixup.heat == Heat::Hot) {
            let field = moves.of(fixup.field);
            (fixup.field, fixup.instruction_end) = (field, field + fixup.instruction_end - fixup.field);
        }
        let labels =
            self.labels.iter_mut().filter(|(heat, _)| *heat == Heat::Hot).map(|(_, position)| position);
        labels.chain(&mut self.safe_points).for_each(|position| *position = moves.of(*position));
        moves
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Code, Decoder, DecoderOptions};
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn every_jump_still_reaches_its_label() {
        let (mut rng, mut asm) = (StdRng::seed_from_u64(1), Assembler::default());
        let labels: Vec<_> = (0..5000).map(|_| asm.new_label()).collect();
        let (mut wanted, mut aligned) = (Vec::new(), Vec::new());
        for (index, &label) in labels.iter().enumerate() {
            if rng.random_bool(0.2) {
                asm.align(32);
                aligned.push(label);
            }
            asm.bind(label);
            asm.bytes(&nops(rng.random_range(0..12)));
            let target = labels[(index + rng.random_range(0..24)).saturating_sub(12).min(labels.len() - 1)];
            asm.branch([Code::Jmp_rel32_64, Code::Jne_rel32_64][index % 2], Target::Label(target));
            wanted.push(target);
        }
        asm.shorten_jumps(|_| None);
        let mut code = vec![0; asm.len()];
        asm.link(&mut code, 0, |_| unreachable!());
        let decoded = Decoder::new(64, &code, DecoderOptions::NONE).into_iter();
        let jumps: Vec<_> =
            decoded.filter(|it| it.is_jmp_short_or_near() || it.is_jcc_short_or_near()).collect();
        let reached: Vec<_> = jumps.iter().map(|jump| jump.near_branch64() as usize).collect();
        assert_eq!(reached, wanted.into_iter().map(|label| asm.offset_of(label)).collect::<Vec<_>>());
        assert!(aligned.into_iter().all(|label| asm.offset_of(label).is_multiple_of(32)));
        assert!(jumps.iter().filter(|jump| jump.len() == 2).count() > jumps.len() / 2);
    }
}
