//! Types with one number in each block.

/// The largest scale byte, 448. The next one is NaN.
pub const MAX_SCALE_CODE: u8 = 0x7E;

/// The value of each E4M3 scale byte. Invalid bytes read as zero, as in ggml; `check_values` finds them.
pub static SCALES: [f32; 256] = {
    let mut table = [0.0; 256];
    let mut code = 0;
    while code <= MAX_SCALE_CODE as usize {
        let exponent = code >> 3;
        let mantissa = code & 7;
        let steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
        table[code] = steps as f32 / 512.0;
        code += 1;
    }
    table
};

#[inline(always)]
pub fn e4m3(byte: u8) -> f32 {
    let magnitude = if byte & 0x7F == 0x7F { f32::NAN } else { SCALES[usize::from(byte & 0x7F)] };
    f32::from_bits(magnitude.to_bits() | u32::from(byte & 0x80) << 24)
}

pub(crate) fn decode_each<const N: usize>(bytes: &[u8], out: &mut [f32], decode: impl Fn([u8; N]) -> f32) {
    for (value, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *value = decode(*bytes);
    }
}
