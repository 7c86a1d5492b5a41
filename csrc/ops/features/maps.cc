// Maps from integers to integers, as blobs that a checkpoint can hold.
#include "core/savable.h"
#include "ops/common/row_writer.h"
#include "ops/common/wire.h"
#include "ops/features/id_positions.h"

namespace opreg {
namespace {

// Saved as a TensorProtos of its keys and its values. These are the fields' numbers.
enum { kProtos = 1, kDims = 1, kDataType = 2, kInt32Data = 4, kInt64Data = 10 };

std::string saved_type(DType keys, DType values) {
  return concat({"(std::unordered_map<", keys, "_t, ", values, "_t>)"});
}

struct Column {
  DType dtype;
  Ints values;
};

// It never changes once it is made.
struct IntegerMap : SavableObject {
  // Of a repeated key, the first counts.
  IntegerMap(const Column& keys, const Column& values)
      : columns{{keys.dtype, {}}, {values.dtype, {}}} {
    const Ints reversed(keys.values.rbegin(), keys.values.rend());
    const auto size = static_cast<int64_t>(reversed.size());
    const IdPositions from_end({reversed.data(), size});
    for (int64_t k = 0; k < size; ++k) {
      if (from_end[keys.values[k]] != size - 1 - k) continue;
      columns[0].values.push_back(keys.values[k]);
      columns[1].values.push_back(values.values[k]);
    }
  }
  const char* type_name() const override { return "Map"; }

  SavedObject save() override {
    std::string content;
    for (const Column& column : columns) {
      std::string tensor;
      wire::put_integer(tensor, kDims, column.values.size());
      wire::put_integer(tensor, kDataType, static_cast<int>(column.dtype));
      for (const int64_t value : column.values) {
        wire::put_integer(tensor, column.dtype == DType::Int32 ? kInt32Data : kInt64Data, value);
      }
      wire::put_bytes(content, kProtos, tensor);
    }
    return {saved_type(columns[0].dtype, columns[1].dtype), {}, content};
  }

  Column columns[2];
};

std::shared_ptr<Object> load_map(const SavedObject& saved) {
  std::vector<Column> columns;
  for (const wire::Field& field : wire::fields(saved.content, "the map")) {
    const auto tensor = wire::fields(field.bytes, "the map");
    const bool narrow = wire::integer(tensor, kDataType) == static_cast<int>(DType::Int32);
    columns.push_back({narrow ? DType::Int32 : DType::Int64,
                       wire::integers(tensor, narrow ? kInt32Data : kInt64Data, "the map")});
  }
  OPREG_CHECK(columns.size() == 2 && columns[0].values.size() == columns[1].values.size() &&
                  saved.type == saved_type(columns[0].dtype, columns[1].dtype),
              "the map is damaged");
  return std::make_shared<IntegerMap>(columns[0], columns[1]);
}

OPREG_DECLARATIONS {
  for (const DType keys : {DType::Int32, DType::Int64}) {
    for (const DType values : {DType::Int32, DType::Int64}) {
      object_loaders()[saved_type(keys, values)] = load_map;
    }
  }
}

using Types = std::pair<DType, DType>;

Types plan_create(PlanContext& c) {
  for (const char* name : {"key_dtype", "value_dtype"}) {
    OPREG_CHECK(kIndices.contains(c.dtype_arg(name)), "argument '", name, "' must be ", kIndices,
                ", got ", c.dtype_arg(name));
  }
  c.defer_output(0, DType::Object);
  return {c.dtype_arg("key_dtype"), c.dtype_arg("value_dtype")};
}

void run_create(RunContext& c, const Types& types) {
  c.set_output(
      0, Tensor(std::make_shared<IntegerMap>(Column{types.first, {}}, Column{types.second, {}})));
}

OPREG_OPERATOR(CreateMap)
    .doc("Creates an empty map.")
    .output("map", "The map.")
    .arg("key_dtype", static_cast<int>(DType::Int32), "int32 or int64, as a TensorProto.DataType.")
    .arg("value_dtype", static_cast<int>(DType::Int32), "The same for the values.")
    .effect(Effect::Stateful)
    .plan(plan_create)
    .cpu(run_create)
    .zero_gradient();

void plan_from_pairs(PlanContext& c) {
  c.expect_size(1, c.input(0).size());
  c.defer_output(0, DType::Object);
}

void run_from_pairs(RunContext& c) {
  const auto column = [&](int i) {
    const Tensor& given = c.input(i);
    Ints values(given.size());
    convert_elements(DType::Int64, values.data(), given.dtype(), given.raw(), given.size());
    return Column{given.dtype(), values};
  };
  c.set_output(0, Tensor(std::make_shared<IntegerMap>(column(0), column(1))));
}

OPREG_OPERATOR(KeyValueToMap)
    .doc("Makes a map. Of a repeated key, the first counts.")
    .input("keys", kIndices, "The keys.")
    .input("values", kIndices, "A value for each.")
    .output("map", "The map.")
    .effect(Effect::Stateful)
    .plan(plan_from_pairs)
    .cpu(run_from_pairs)
    .zero_gradient();

void plan_to_pairs(PlanContext& c) {
  const auto* map = dynamic_cast<const IntegerMap*>(c.input_value(0).object());
  OPREG_CHECK(map, c.input_name(0), " does not hold a map");
  for (const int j : {0, 1}) c.defer_output(j, map->columns[j].dtype);
}

void run_to_pairs(RunContext& c) {
  for (const int j : {0, 1}) output_integers(c, j, c.object<IntegerMap>(0).columns[j].values);
}

OPREG_OPERATOR(MapToKeyValue)
    .doc("The contents of a map, in the order in which they were given.")
    .input("map", DType::Object, "The map.")
    .output("keys", "A vector.")
    .output("values", "A value for each key.")
    .effect(Effect::Stateful)
    .plan(plan_to_pairs)
    .cpu(run_to_pairs)
    .zero_gradient();

}  // namespace
}  // namespace opreg
