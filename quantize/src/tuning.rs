//! The numbers that were found by experiment. To change one changes the files that are written.

/// What is added to each entry of a Gram matrix's diagonal. Some of it grows with the *scarcity* of tokens,
/// which is the number of inputs over the number of tokens.
#[derive(Clone, Copy)]
pub struct Damping {
    /// A share of the mean entry: the first number, plus the second times the scarcity.
    pub flat: [f32; 2],
    /// A share of the entry itself, which weakens chance correlations of the strongest inputs too: the larger
    /// of the first number, and the second times the scarcity.
    pub own: [f32; 2],
}

pub struct Tuning;

impl Tuning {
    /// For pushing rounding errors into other weights. Correlations of few tokens do not hold on other texts.
    pub const FEEDBACK: Damping = Damping { flat: [0.04, 0.0], own: [0.15, 2.0] };
    /// The same for attention's values. Damping would hide the errors that averaging cancels.
    pub const AVERAGED_FEEDBACK: Damping = Damping { flat: [0.0, 0.0], own: [0.05, 1.0] };
    /// For an expert's gate and up, whose tokens differ from text to text.
    pub const EXPERT_FEEDBACK: Damping = Damping { flat: [0.2, 0.0], own: [0.15, 2.0] };
    /// For its down. A neuron that slept through calibration may be the one that another text wakes.
    pub const EXPERT_DOWN_FEEDBACK: Damping = Damping { flat: [1.0, 2.0], own: [0.15, 2.0] };
    /// For an embedding that is also the head. Its rows are looked up too, and there every input counts alike.
    pub const TIED_FEEDBACK: Damping = Damping { flat: [0.6, 0.0], own: [0.25, 2.0] };
    /// For regressing the error from upstream on the inputs. With a weaker ridge, noise is fitted.
    pub const REGRESSION: Damping = Damping { flat: [0.0, 12.0], own: [0.0, 4.0] };
    /// The same for the stream's error, of which the inputs explain half as much: only a few percent.
    pub const STREAM_REGRESSION: Damping = Damping { flat: [0.0, 24.0], own: [0.0, 8.0] };
    /// Shares of the mean entry that are added besides, tried in turn until the matrix factors.
    pub const FALLBACKS: [f32; 4] = [0.01, 0.1, 1.0, 10.0];
    /// A matrix that the gate would call damaged is rounded again. These multiply, in turn, the dampings that
    /// hold its weights near the source's, and divide the correction's limit.
    pub const CAUTIONS: [f32; 4] = [1.0, 6.0, 36.0, 216.0];
    /// Each pass of descent costs about twice the first rounding, and gains half as much as the one before.
    pub const PASSES: usize = 3;
    /// Experts have most of the weights, and statistics too rough to be worth fitting closely.
    pub const EXPERT_PASSES: usize = 1;
    /// Of so many tokens one stands alone, as the start of a sequence, up to the second number in all.
    pub const LONE_ONE_IN: usize = 64;
    pub const MOST_LONE_TOKENS: usize = 512;
    /// The first token of a sequence counts as so many.
    pub const FIRST_WEIGHT: f32 = 4.0;
    /// Unless it is *huge*: its largest input is more than so many times a usual token's.
    pub const HUGE_FIRST_INPUT: f32 = 8.0;
    /// Share of its own diagonal added to the huge first tokens' part, which is much the same in any text.
    pub const FIRST_SHRINKAGE: f32 = 0.01;
    /// The most that first tokens may outweigh the rest. Past that, every weight would be bent to serve them.
    pub const MAX_FIRST_SHARE: f32 = 4.0;
    /// How far the correction may move a weight, as a share of the tensor's largest. A few channels of
    /// the residual stream hold huge values on a few tokens, and chasing their error would swamp a row.
    pub const MAX_MOVE: f32 = 0.5;
    /// A token's error counts for at most so many times the usual one. A token that becomes an attention sink
    /// in one model alone is off by a thousand times as much, and would be all that the regression fits.
    pub const MAX_TOKEN_ERROR: f32 = 4.0;
    /// An expert's row that lies so many times plain rounding's error from the source is pulled back to the second
    /// distance, and rounded again.
    pub const STRAY_DISTANCE: f32 = 2.9;
    pub const PULLED_DISTANCE: f32 = 2.2;
    /// The share of a coarse type's shrinkage that stretching undoes. All of it would add more error than it saves.
    pub const STRETCH: f32 = 0.6;

    /// Probes concern one head at a time, for which few tokens are enough.
    pub const PROBED_BATCHES: usize = 4;
    /// How much the plain inputs count beside the averaged ones, which are few and see only some heads.
    pub const PLAIN_SHARE: f32 = 0.5;
    /// A head is rounded in so many steps. The rows of one step do not help each other, but go side by side.
    pub const ROW_STEPS: usize = 16;
    /// A head has few rows, so tokens are ample, and small shares of each entry and of their mean will do.
    pub const ROW_OWN_DAMPING: f32 = 0.02;
    pub const ROW_FLAT_DAMPING: f32 = 0.005;

    /// It cuts off the tokens that would derail a run. The temperature is 1: any hotter, and the model's own text
    /// soon turns into gibberish, which leaves much of the model idle.
    pub const TOP_P: f32 = 0.99;
    /// The embedded text gives this share. It has kinds and languages that a model may write badly.
    pub const EMBEDDED_ONE_IN: usize = 4;

    /// For a pilot, which needs only the strongest directions of each input.
    pub const PILOT_TOKENS: usize = 4096;
    /// About what calibration leaves of the KLD that plain rounding adds. Q8_0 is always rounded plainly.
    pub const CALIBRATED_SHARE: f64 = 0.35;
    /// A matrix with a weight of so many times its usual one is measured in a lattice type too, as are at most so
    /// many such matrices.
    pub const HUGE_WEIGHT: f32 = 40.0;
    pub const MOST_WITH_HUGE_WEIGHTS: usize = 6;
    /// The share of the noise of inputs in blocks of 256 that blocks of 32 avoid, where an outlier makes it matter.
    pub const LONG_BLOCKS_EXCESS: f64 = 0.8;

    /// Adam's rate for the logarithm of a block's scale, over its type's relative error, in a training of
    /// [`Self::TRAINING_STEPS`]. It falls to zero by the last step.
    pub const TRAINING_RATE: f32 = 0.024;
    pub const TRAINING_STEPS: f32 = 48.0;
    /// How long Adam remembers the gradient, and its square.
    pub const MOMENTUM: [f32; 2] = [0.8, 0.98];
    /// The most that such a logarithm may move, over the same error. The gate allows a matrix 0.4.
    pub const MOST_TRAINED: f32 = 0.35;
    /// Of so many windows one is held out, to tell whether training has helped.
    pub const HELD_OUT_ONE_IN: usize = 16;

    /// A channel's scale is its inputs' energy to the first power, over its weights' energy to the second. For
    /// noise that is even within a group both would be a quarter, but a group's largest value is nearly exact.
    pub const INPUT_POWER: f32 = 0.2;
    pub const WEIGHT_POWER: f32 = 0.25;
    /// The share of the mean energy that is added to each channel's, so that a silent one gets no extreme scale.
    pub const CHANNEL_FLOOR: f32 = 1e-3;
    /// The same for an expert, whose neuron that slept here may be the one that another text wakes.
    pub const EXPERT_CHANNEL_FLOOR: f32 = 0.25;
    /// So many tokens count as much as the guess that all of an expert's channels are alike.
    pub const PRIOR_TOKENS: f32 = 32.0;
    /// For a static scale. Other texts have larger values than calibration saw, which the runtime would clip.
    pub const HEADROOM: f32 = 3.0;
    /// Past this many times a usual token's largest value, headroom would push its group scales out of range.
    pub const MOST_OVER_USUAL: f32 = 256.0;
}
