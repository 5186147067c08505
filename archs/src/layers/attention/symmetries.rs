//! What attention tells calibration and the transforms of itself.

use denforge_kernels::{Backend, HeadShape};

use super::{Attention, HeadProjection, OutputGates, QkNorms, SINKS};
use crate::layers::{Builder, Channels, LoadedLayer, Order, Side, Table};
use crate::pass::Linear;
use crate::tensors::ProbeKind;

impl<B: Backend> Attention<B> {
    pub(super) fn declare_symmetries(&self, build: &mut Builder<B>, norms: QkNorms) {
        let Some((k, v)) = self.projected() else { return };
        self.declare_probes(build.table, k, v);
        let order = self.order_of_heads(k, v, norms).of_units(Side::Columns, &[&build.scope.name(SINKS)]);
        build.table.orders.push(order);
        build.table.channels.extend(self.key_channels(k, norms));
        // A gate for each value would not turn with them.
        build.table.value_heads.extend(self.inner_channels().filter(|_| self.gates == OutputGates::None));
    }

    fn declare_probes(&self, table: &mut Table, k: &HeadProjection<B>, v: &Linear<B>) {
        let HeadShape { heads, kv_heads, head_dim } = self.heads;
        for spec in &mut table.specs {
            if spec.name == v.name {
                // The probe cuts the input into heads.
                spec.probes = spec.shape[1].is_multiple_of(head_dim).then_some(ProbeKind::Averages);
            } else if spec.name == self.q.linear.name || spec.name == k.linear.name {
                spec.probes = Some(ProbeKind::Directions);
                spec.rows_per_head =
                    spec.shape[0] / if spec.name == k.linear.name { kv_heads } else { heads };
            }
        }
    }

    fn norm_names<'a>(&'a self, k: &'a HeadProjection<B>) -> Option<[&'a str; 2]> {
        Some([&self.q.norm.as_ref()?.name, &k.norm.as_ref()?.name])
    }

    fn order_of_heads(&self, k: &HeadProjection<B>, v: &Linear<B>, norms: QkNorms) -> Order {
        let HeadShape { heads, kv_heads, .. } = self.heads;
        let by_head = [&self.q.linear].into_iter().chain(&self.gate).map(|linear| &*linear.name);
        let order = Order::new(heads, heads / kv_heads)
            .of_units(Side::Rows, &Vec::from_iter(by_head))
            .of_units(Side::Columns, &[&self.output.name])
            .of_groups(Side::Rows, &[&k.linear.name, &v.name]);
        match self.norm_names(k).filter(|_| norms == QkNorms::Whole) {
            Some([q_norm, k_norm]) => {
                order.of_units(Side::Columns, &[q_norm]).of_groups(Side::Columns, &[k_norm])
            }
            None => order,
        }
    }

    /// Scores stay the same if a channel grows in the queries as it shrinks in the keys.
    fn key_channels(&self, k: &HeadProjection<B>, norms: QkNorms) -> Option<Channels> {
        let HeadShape { heads, kv_heads, head_dim } = self.heads;
        let repeats = if norms == QkNorms::EachHead { 1 } else { heads / kv_heads };
        let channels = match self.norm_names(k) {
            // A checkpoint would have no place for the scales.
            Some(_) if matches!(norms, QkNorms::Constant(_)) => return None,
            Some([q_norm, k_norm]) => Channels::new(k_norm, &[q_norm]),
            None if self.gates == OutputGates::InQueries => return None,
            None => Channels {
                row_readers: vec![self.q.linear.name.clone()],
                ..Channels::new(&k.linear.name, &[])
            },
        };
        let pairs = k.rope().map(|rope| rope.pairs()).unwrap_or_default();
        Some(Channels { run: head_dim, repeats, pairs, ..channels.unsmoothed() })
    }
}
