//! Operations that treat each row on its own.

use super::{Buffer, Isa, lanes};

pub fn rms_norm(isa: Isa, x: &Buffer, weight: &Buffer, epsilon: f32) -> Buffer {
    assert_eq!(weight.len(), x.columns());
    let mut out = Buffer::new(x.rows(), x.columns());
    out.for_each_row(
        isa,
        #[inline(always)]
        |index, out| {
            let row = x.row(index);
            let gain = 1.0 / (lanes::sum_of(row, |value| value * value) / row.len() as f32 + epsilon).sqrt();
            for ((out, value), weight) in out.iter_mut().zip(row).zip(weight.iter()) {
                *out = value * gain * weight;
            }
        },
    );
    out
}

pub fn add(isa: Isa, x: &mut Buffer, y: &Buffer, sign: f32) {
    assert!(y.columns() == x.columns() && (y.rows() == 1 || y.rows() == x.rows()));
    x.for_each_row(
        isa,
        #[inline(always)]
        |index, row| {
            for (x, y) in row.iter_mut().zip(y.row(index % y.rows())) {
                *x += sign * y;
            }
        },
    );
}

pub fn swiglu(isa: Isa, gate: &mut Buffer, up: &Buffer) {
    assert_eq!(gate.len(), up.len());
    gate.for_each_row(
        isa,
        #[inline(always)]
        |index, row| {
            for (gate, up) in row.iter_mut().zip(up.row(index)) {
                *gate = *gate / (1.0 + lanes::exp(-*gate)) * up;
            }
        },
    );
}
