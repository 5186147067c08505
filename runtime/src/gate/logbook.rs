//! A long document that is made up from a seed: the logbook of a depot, whose entries refer to earlier ones.
//!
//! A repeated text would be no use for long windows, since a model copies it and so hides its errors.

use fastrand::Rng;

const GOODS: &str = "copper wire,dried apricots,window glass,lamp oil,sailcloth,barley,roof slates,green tea,\
                     printing ink,walnut planks,sea salt,beeswax,brass hinges,wool blankets,clay pipes,lentils,\
                     fishing nets,violin strings,coffee,rubber boots,paper lanterns,chalk,olive soap,rope";
const HOLDERS: &str = "crates,barrels,sacks,bales,boxes,pallets,drums,baskets";
const CARRIERS: &str =
    "the morning ferry,a river barge,the night train,a hired lorry,the mail boat,a farm cart";
const SOURCES: &str = "the north quay,the old mill,the salt marsh,the upper valley,the lighthouse road,\
                       the eastern islands,the border market,the canal basin,the hill farms,the dry dock";
const REMARKS: &str = "Rain had got under the cover, but nothing was spoiled.,The seals were whole.,\
                       It came a day late because of fog.,The papers were missing at first.,\
                       Two labels had to be written again.,The weight agreed with the invoice.,\
                       It has to be kept away from the stove.,The driver asked for a receipt.";
/// One entry in so many looks back at an earlier one.
const RECALLS_ONE_IN: usize = 3;

fn pick(list: &'static str, random: &mut Rng) -> &'static str {
    let separator = if list.ends_with('.') { ".," } else { "," };
    let items: Vec<&str> = list.split(separator).collect();
    items[random.usize(..items.len())].trim_end_matches('.')
}

pub struct Delivery {
    pub number: usize,
    pub goods: &'static str,
    amount: String,
    source: &'static str,
    shelf: String,
}

pub struct Logbook {
    random: Rng,
    pub deliveries: Vec<Delivery>,
}

impl Logbook {
    pub fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), deliveries: Vec::new() }
    }

    /// A line, with its line break.
    pub fn next_entry(&mut self) -> String {
        if self.deliveries.is_empty() || self.random.usize(..RECALLS_ONE_IN) > 0 {
            return self.deliver();
        }
        let Delivery { number, goods, amount, source, shelf } =
            &self.deliveries[self.random.usize(..self.deliveries.len())];
        match self.random.usize(..3) {
            0 => format!(
                "Lot {number} was counted again on shelf {shelf}: it still has {amount} of {goods}.\n"
            ),
            1 => format!(
                "A buyer asked about lot {number}, the {goods} from {source}, and saw shelf {shelf}.\n"
            ),
            _ => {
                format!("The bill for lot {number} was paid. It covers {amount} of {goods} from {source}.\n")
            }
        }
    }

    fn deliver(&mut self) -> String {
        let random = &mut self.random;
        let number = self.deliveries.last().map_or(100, |last| last.number) + random.usize(1..10);
        let goods = pick(GOODS, random);
        let amount = format!("{} {}", random.usize(2..100), pick(HOLDERS, random));
        let source = pick(SOURCES, random);
        let shelf = format!("{}{}", random.char('A'..='M'), random.usize(1..40));
        let carrier = pick(CARRIERS, random);
        let remark = pick(REMARKS, random);
        let entry = match random.bool() {
            true => format!(
                "Lot {number}: {amount} of {goods} came from {source} by {carrier}, for shelf {shelf}."
            ),
            false => format!(
                "Lot {number} is on shelf {shelf}. From {source}, {carrier} brought {amount} of {goods}."
            ),
        };
        self.deliveries.push(Delivery { number, goods, amount, source, shelf });
        format!("{entry} {remark}.\n")
    }

    /// Entries of at least so many bytes.
    pub fn entries(&mut self, bytes: usize) -> String {
        let mut text = String::new();
        while text.len() < bytes {
            text += &self.next_entry();
        }
        text
    }
}
