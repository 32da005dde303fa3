typedef u16 f16; typedef u16 bf16;  // 16-bit floats are stored as their bits.
#ifdef UOPC_LONG_INDICES
typedef i64 idx; typedef u64 uidx;
#else
typedef i32 idx; typedef u32 uidx;
#endif
template <class To, class From> DEVICE To bitcast(From from) { union { From from; To to; } both = {from}; return both.to; }
template <int N> struct alignas(4 * N) Words { u32 word[N]; };
#ifdef UOPC_UNALIGNED
template <int N, class T> union Elements { Words<N> words; T element[4 * N / sizeof(T)]; };
template <int N, class T> DEVICE Words<N> load(const T *from) {
  Elements<N, T> all;
  for (unsigned i = 0; i < 4 * N / sizeof(T); i++) all.element[i] = from[i];
  return all.words;
}
template <int N, class T> DEVICE void store(T *to, Words<N> words) {
  Elements<N, T> all = {words};
  for (unsigned i = 0; i < 4 * N / sizeof(T); i++) to[i] = all.element[i];
}
#else
template <int N, class T> DEVICE Words<N> load(const T *from) { return *(const Words<N> *)from; }
template <int N, class T> DEVICE void store(T *to, Words<N> words) { *(Words<N> *)to = words; }
#endif
// Atomically replaces `*element` with `change(*element)`, by a compare-and-swap of the word that contains it.
template <class Word, class T, class Change> DEVICE void update(T *element, Change change) {
  Word *word = (Word *)((u64)element / sizeof(Word) * sizeof(Word)), seen = *word, expected;
  do {
    union { Word word; T parts[sizeof(Word) / sizeof(T)]; } next = {expected = seen};
    next.parts[element - (T *)word] = change(next.parts[element - (T *)word]);
    seen = next.word == expected ? expected : compare_and_swap(word, expected, next.word);
  } while (seen != expected);
}
