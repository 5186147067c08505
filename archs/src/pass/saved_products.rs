//! A stage's matrix products, kept so that it can repeat its first rows without reading a weight.

use denforge_formats::{Result, invalid};
use denforge_kernels::Backend;

use super::state::Few;

pub struct SavedProducts<B: Backend> {
    /// The rows of the batch that was recorded.
    tokens: usize,
    products: Vec<B::Buf>,
    /// While replaying, the next product.
    next: Option<usize>,
}

impl<B: Backend> SavedProducts<B> {
    pub fn new(tokens: usize) -> Self {
        Self { tokens, products: Vec::new(), next: None }
    }

    /// The next pass, whose batch must be the start of the recorded one, takes its products from here.
    pub fn replay(&mut self) {
        self.next = Some(0);
    }

    pub(crate) fn products<const N: usize>(
        &mut self,
        backend: &B,
        tokens: usize,
        compute: impl FnOnce() -> Result<[B::Buf; N]>,
    ) -> Result<[B::Buf; N]> {
        let Some(next) = &mut self.next else {
            let products = compute()?;
            for product in &products {
                self.products.push(backend.copy(product)?);
            }
            return Ok(products);
        };
        // A product of experts has several rows for each token.
        let start = |product: &B::Buf| {
            let rows: Few<_> = (0..backend.shape(product).0 / self.tokens * tokens).collect();
            backend.select_rows(product, &rows)
        };
        let products = self.products.iter().skip(*next).take(N).map(start).collect::<Result<Vec<_>>>()?;
        *next += N;
        products.try_into().map_err(|_| invalid!("a stage did not repeat what it had done"))
    }
}
