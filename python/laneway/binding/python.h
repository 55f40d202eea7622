// What the binding needs of Python's stable interface: references, exceptions, keywords and opaque objects.
#pragma once

#include <Python.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string>
#include <typeinfo>

namespace laneway::python {

// Python's exception has been set.
struct Raised : std::exception {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

// Takes the result of a call that gives a new reference, or null when it has raised.
inline Object owned(PyObject* result) {
  if (result == nullptr) throw Raised();
  return Object(result);
}
inline Object shared(PyObject* object) { return Object(Py_NewRef(object)); }
inline Object none() { return shared(Py_None); }

inline uint64_t numberIn(PyObject* object) {
  const uint64_t number = PyLong_AsUnsignedLongLong(object);
  if (number == ~uint64_t{0} && PyErr_Occurred() != nullptr) throw Raised();
  return number;
}

template <size_t kSize>
struct Name {
  // NOLINTNEXTLINE(*-explicit-constructor,*-avoid-c-arrays): a literal becomes a template's argument
  consteval Name(const char (&given)[kSize]) { std::copy_n(given, kSize, text.begin()); }
  std::array<char, kSize> text{};
};

template <Name kName>
PyObject* interned() {
  static PyObject* const name = PyUnicode_InternFromString(kName.text.data());
  return name;
}

template <Name kName>
Object attribute(PyObject* object) {
  return owned(PyObject_GetAttr(object, interned<kName>()));
}
template <Name kName>
Object callMethod(PyObject* object) {
  return owned(PyObject_CallMethodObjArgs(object, interned<kName>(), nullptr));
}

// Runs `work` while other Python threads go on. A launch may wait for a peer that is such a thread.
template <class Work>
auto unlocked(Work work) {
  const std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> state(PyEval_SaveThread(),
                                                                              PyEval_RestoreThread);
  return work();
}

template <class Value>
Object capsuleOf(std::unique_ptr<Value> value) {
  const auto free = [](PyObject* capsule) {
    delete static_cast<Value*>(PyCapsule_GetPointer(capsule, typeid(Value).name()));
  };
  Object capsule = owned(PyCapsule_New(value.get(), typeid(Value).name(), free));
  std::ignore = value.release();
  return capsule;
}

// The arguments of a call. Keywords are found by their identity, which is far quicker than Python's own parser, so they
// must be spelled out in the caller's source. One that is None counts as missing.
class Arguments {
 public:
  Arguments(PyObject* const* values, Py_ssize_t positional, PyObject* keywords)
      : values_(values, positional + (keywords == nullptr ? 0 : PyTuple_Size(keywords))), positional_(positional) {
    for (size_t at = positional_; at < std::min(values_.size(), names_.size()); ++at)
      names_[at] = PyTuple_GetItem(keywords, static_cast<Py_ssize_t>(at - positional_));
  }

  std::span<PyObject* const> all() const { return values_; }

  PyObject* at(size_t position) const {
    if (position < positional_) return values_[position];
    PyErr_SetString(PyExc_TypeError, "a positional argument is missing");
    throw Raised();
  }

  template <class Value>
  Value& capsuleAt(size_t position) const {
    void* value = PyCapsule_GetPointer(at(position), typeid(Value).name());
    if (value == nullptr) throw Raised();
    return *static_cast<Value*>(value);
  }

  // Null if it is missing.
  template <Name kName>
  PyObject* find() const {
    const auto found = std::ranges::find(names_, interned<kName>());
    PyObject* value = found == names_.end() ? Py_None : values_[found - names_.begin()];
    return value == Py_None ? nullptr : value;
  }

  // 0 if it is missing.
  template <Name kName, class Number = unsigned>
  Number number() const {
    PyObject* value = find<kName>();
    return static_cast<Number>(value == nullptr ? 0 : numberIn(value));
  }

 private:
  std::span<PyObject* const> values_;
  size_t positional_;
  std::array<PyObject*, 24> names_{};
};

}  // namespace laneway::python
