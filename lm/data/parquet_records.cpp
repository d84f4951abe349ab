// Parquet, through Arrow.
#include <arrow/array.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

#include "data/records.h"

namespace ampengine::lm {
namespace {

void check_status(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error("it is no whole Parquet file: " + status.message());
}

template <class T>
T checked_result(arrow::Result<T> result) {
  check_status(result.status());
  return *std::move(result);
}

/// Types that JSON lacks, such as dates, become text. Bytes, such as an image's, are left out.
Value value_of(const arrow::Scalar& scalar) {
  const arrow::Type::type type = scalar.type->id();
  if (!scalar.is_valid) return nullptr;
  if (const auto* bytes = dynamic_cast<const arrow::BaseBinaryScalar*>(&scalar))
    return arrow::is_string(type) || type == arrow::Type::STRING_VIEW ? bytes->view() : Value();
  if (const auto* coded = dynamic_cast<const arrow::DictionaryScalar*>(&scalar))
    return value_of(*checked_result(coded->GetEncodedValue()));
  if (const auto* extended = dynamic_cast<const arrow::ExtensionScalar*>(&scalar))
    return value_of(*extended->value);
  if (const auto* list = dynamic_cast<const arrow::BaseListScalar*>(&scalar)) {
    Value::List items;
    for (std::int64_t i = 0; i < list->value->length(); ++i)
      items.push_back(value_of(*checked_result(list->value->GetScalar(i))));
    return items;
  }
  if (const auto* fields = dynamic_cast<const arrow::StructScalar*>(&scalar)) {
    // A column has one type, so a row's struct has every key that any row has. Those are null.
    Value::Dict items;
    for (int i = 0; i < scalar.type->num_fields(); ++i) {
      if (const Value item = value_of(*fields->value[i]); item.is_given())
        items.emplace_back(scalar.type->field(i)->name(), item);
    }
    return items;
  }
  std::string text = scalar.ToString();
  if (type == arrow::Type::BOOL || arrow::is_integer(type)) return parse_value(text);
  return arrow::is_floating(type) ? Value(std::strtod(text.c_str(), nullptr)) : Value(text);
}

}  // namespace

void read_parquet(const std::filesystem::path& file, RecordSink& sink) {
  constexpr std::int64_t kRowsAtOnce = 256;
  sink.unit = "row";
  parquet::ArrowReaderProperties properties;
  properties.set_batch_size(kRowsAtOnce);
  properties.set_pre_buffer(false);  // or it would hold the whole file
  parquet::arrow::FileReaderBuilder builder;
  check_status(builder.OpenFile(file));
  const auto reader = checked_result(builder.properties(properties)->Build());
  const auto bytes = static_cast<double>(file_size(file));
  const auto rows = static_cast<double>(reader->parquet_reader()->metadata()->num_rows());
  const auto batches = checked_result(reader->GetRecordBatchReader());
  while (const auto batch = checked_result(batches->Next())) {
    const auto records = checked_result(batch->ToStructArray());
    for (std::int64_t i = 0; i < records->length(); ++i, ++sink.number)
      sink.use(value_of(*checked_result(records->GetScalar(i))));
    sink.show_position(static_cast<std::uint64_t>(bytes * static_cast<double>(sink.number) / rows));
  }
}

}  // namespace ampengine::lm
