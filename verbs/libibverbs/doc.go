// Package libibverbs lets package verbs, and so the rdma link, drive any card
// that the system's libibverbs does. Import it for its effect:
//
//	import _ "github.com/ringlane/ringlane/verbs/libibverbs"
//
// It is used for cards that have no built-in provider, for those that the built-in
// one does not support, and for every card if RINGLANE_PROVIDER=libibverbs. The library (rdma-core 32 or later) is loaded
// when the first such card is opened, so hosts without it run as before.
//
// It needs no cgo, but the import makes the program dynamically linked against
// the C library, and each post or poll pays for a call into C. That is why it is
// a module of its own. It has run on Soft-RoCE only, and on no real card.
package libibverbs
