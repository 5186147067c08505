//! Mamba-2's tensor table.

use super::Mamba2;
use crate::table::{Origin, Table};
use crate::{Role, TensorSpec};

pub const SOURCE_EMBEDDING: &str = "backbone.embeddings.weight";
pub const SOURCE_HEAD: &str = "lm_head.weight";

pub fn table(mamba: &Mamba2) -> Vec<TensorSpec> {
    let Mamba2 { width, inner, heads, groups, taps, vocabulary, .. } = *mamba;
    let (channels, mut table) = (mamba.channels(), Table::default());
    table.copy("token_embd.weight", SOURCE_EMBEDDING, &[vocabulary, width], Role::Embedding);
    for layer in 0..mamba.layers {
        table.enter(1 + layer, &format!("blk.{layer}."), &format!("backbone.layers.{layer}."));
        table.weight("attn_norm", "norm", &[width], Role::Float);
        let projections = [("in", [inner + channels + heads, width]), ("out", [width, inner])];
        for (group, (side, shape)) in projections.into_iter().enumerate() {
            table.weight(
                &format!("ssm_{side}"),
                &format!("mixer.{side}_proj"),
                &shape,
                Role::Linear { group },
            );
            if mamba.biased {
                table.copy(
                    &format!("ssm_{side}.bias"),
                    &format!("mixer.{side}_proj.bias"),
                    &shape[..1],
                    Role::Float,
                );
            }
        }
        let mixer = |name: &str| table.source(&format!("mixer.{name}"));
        let bias = if mamba.convolution_bias { Origin::Copied(mixer("conv1d.bias")) } else { Origin::Zeros };
        #[rustfmt::skip]
        let small: [(&str, Origin, &[usize]); 6] = [
            ("ssm_conv1d.weight", Origin::Reshaped(mixer("conv1d.weight"), vec![channels, 1, taps]), &[channels, taps]),
            ("ssm_conv1d.bias",   bias,                                                              &[channels]),
            ("ssm_dt.bias",       Origin::Copied(mixer("dt_bias")),                                  &[heads]),
            ("ssm_a",             Origin::NegatedExp(mixer("A_log")),                                &[heads, 1]),
            ("ssm_d",             Origin::Reshaped(mixer("D"), vec![heads]),                         &[heads, 1]),
            ("ssm_norm.weight",   Origin::Reshaped(mixer("norm.weight"), vec![inner]),               &[groups, inner / groups]),
        ];
        for (name, origin, shape) in small {
            table.derive(name, origin, shape, Role::Float);
        }
    }
    table.enter(1 + mamba.layers, "", "");
    table.weight("output_norm", "backbone.norm_f", &[width], Role::Float);
    if !mamba.tied {
        table.copy("output.weight", SOURCE_HEAD, &[vocabulary, width], Role::Head);
    }
    table.specs
}
