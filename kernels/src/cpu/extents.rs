//! How large rows are, and the limit on those that stand out.

use super::{Buffer, Isa, lanes};

pub fn row_peaks(isa: Isa, x: &Buffer) -> Buffer {
    let mut peaks = Buffer::new(x.rows(), 1);
    peaks.for_each_row(
        isa,
        #[inline(always)]
        |row, peak| {
            // As integers, magnitudes keep their order and NaN comes out on top.
            let bits = x.row(row).iter().map(|value| value.abs().to_bits());
            peak[0] = f32::from_bits(bits.fold(0, u32::max));
        },
    );
    peaks
}

pub fn limit_rows(isa: Isa, x: &mut Buffer, times: f32) {
    let mut norms = Buffer::new(x.rows(), 1);
    norms.for_each_row(
        isa,
        #[inline(always)]
        |row, norm| norm[0] = lanes::sum_of(x.row(row), |value| value * value).sqrt(),
    );
    let logs: Vec<f32> = norms.iter().filter(|&&norm| norm > 0.0).map(|norm| norm.ln()).collect();
    let limit = times * (logs.iter().sum::<f32>() / logs.len() as f32).exp();
    let columns = x.columns();
    for (row, &norm) in x.chunks_mut(columns).zip(norms.iter()).filter(|&(_, &norm)| norm > limit) {
        row.iter_mut().for_each(|value| *value *= limit / norm);
    }
}

#[cfg(test)]
mod tests {
    use crate::{Activations, Backend, Cpu, Isa};

    #[test]
    fn only_a_row_far_over_the_usual_norm_is_shortened() {
        let cpu = Cpu::new(Isa::best(), Activations::F32);
        // The norms that count are 1, 5 and 200, whose geometric mean is 10.
        let mut x = cpu.upload(&[0.0, 1.0, 0.0, 0.0, 3.0, -4.0, -120.0, 160.0], 2).unwrap();
        assert_eq!(*cpu.row_peaks(&x).unwrap(), [1.0, 0.0, 4.0, 160.0]);
        cpu.limit_rows(&mut x, 2.0).unwrap();
        let expected = [0.0, 1.0, 0.0, 0.0, 3.0, -4.0, -12.0, 16.0];
        assert!(x.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-4));
    }
}
