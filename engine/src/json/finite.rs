//! A serializer that writes nothing and refuses NaN and the infinities, which serde_json would
//! turn into `null`.

use serde::ser::{self, Error as _, Serialize, Serializer};
use serde_json::{Error, Result};

pub(super) struct Finite;

macro_rules! accept {
    ($result:expr => $ok:ty: $($method:ident($($value:ty),*)),*) => {
        $(fn $method(self $(, _: $value)*) -> Result<$ok> { Ok($result) })*
    };
}

macro_rules! descend {
    ($($method:ident($($label:ty),*)),*) => {
        $(fn $method<T: Serialize + ?Sized>(self $(, _: $label)*, value: &T) -> Result<()> {
            value.serialize(self)
        })*
    };
}

type Name = &'static str;

impl Serializer for Finite {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    accept!(() => ():
        serialize_bool(bool), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128),
        serialize_none(), serialize_unit(), serialize_unit_struct(Name), serialize_unit_variant(Name, u32, Name));
    accept!(Self => Self:
        serialize_seq(Option<usize>), serialize_map(Option<usize>), serialize_tuple(usize),
        serialize_tuple_struct(Name, usize), serialize_tuple_variant(Name, u32, Name, usize),
        serialize_struct(Name, usize), serialize_struct_variant(Name, u32, Name, usize));
    descend!(serialize_some(), serialize_newtype_struct(Name), serialize_newtype_variant(Name, u32, Name));

    fn serialize_f32(self, number: f32) -> Result<()> {
        self.serialize_f64(number.into())
    }

    fn serialize_f64(self, number: f64) -> Result<()> {
        if number.is_finite() { Ok(()) } else { Err(Error::custom(format_args!("it contains {number}"))) }
    }
}

macro_rules! compound {
    ($($compound:ident: $($method:ident($($label:ty)?)),*;)*) => {
        $(impl ser::$compound for Finite {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self $(, _: $label)?, value: &T) -> Result<()> {
                value.serialize(Self)
            })*

            accept!(() => (): end());
        })*
    };
}

compound! {
    SerializeSeq: serialize_element();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeTupleVariant: serialize_field();
    SerializeMap: serialize_key(), serialize_value();
    SerializeStruct: serialize_field(Name);
    SerializeStructVariant: serialize_field(Name);
}
