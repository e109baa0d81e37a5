// Package wire is the protocol between the device model and the processes that
// use it. Each call is one packet on a Unix SOCK_SEQPACKET socket, a [Request]
// followed by its inputs, and is answered by one packet, a [Reply] followed by
// its outputs. Both ends are the same program, so structs travel as they lie in
// memory.
package wire

// MaxPacket bounds a request or a reply.
const MaxPacket = 8 << 10

// An Op says what a call stands for.
type Op uint32

// The calls. File is the open file that a call concerns.
const (
	Hello        Op = iota + 1 // input: the model's secret; value: its process id; output: the Machine in JSON
	Devices                    // output: []Listing; value: how many
	OpenVerbs                  // argument: the card; value: the new file
	OpenCM                     // value: the new file
	Close                      //
	Command                    // argument: the command; a uverbs or rdma_cm command, as the file is
	Method                     // arguments: object, method; input and output: []Attr
	GIDs                       // output: []abi.GIDEntry; value: how many
	Map                        // arguments: offset, size; the reply carries a memfd
	Readiness                  // the reply carries a pipe that yields a byte when ReadEvent is due
	ReadEvent                  // output: one event; value: its size
	SetOption                  // arguments: id, level, name; input: the value
	Migrate                    // arguments: id, the old file; value: events reported
	GetCounts                  // output: Counters
	TakeFaults                 // output: lines of text; value: their size
	SetLocked                  // argument: the limit in bytes
	SetDelay                   // argument: how long a firmware command takes
	LoseRequests               // argument: how many
	ChangeCard                 // arguments: the card, a Change
	ListQPs                    // argument: the number after which to start; output: []QP; value: how many
	FailQP                     // argument: its number
	SilenceQP                  // arguments: its number, and 1 to lose its packets or 0 to stop
)

// A Request heads a call.
type Request struct {
	Op   Op
	File uint32
	Args [3]uint64
	In   [2]uint32 // sizes of the inputs that follow: core and driver data
	Out  [2]uint32 // sizes of the outputs wanted
}

// A Reply heads an answer. The outputs follow unless Errno is set.
type Reply struct {
	Errno uint64
	Value uint64
	Delay uint64 // nanoseconds that the caller must wait for the firmware
}

// An Attr is an argument of an ioctl method. The model's methods have none above 8 bytes.
type Attr struct {
	ID    uint32
	Size  uint32 // 0 for a handle
	Value uint64
}

// The identity of the first card.
const (
	DeviceName = "mlx5_0"
	NodeGUID   = 0x0200_00ff_fe00_0001
)

// Counters say what the device has done, for all processes together.
type Counters struct {
	Commands   uint64 // uverbs and rdma_cm calls: each would be a system call
	EventReads uint64 // events read from any channel: likewise
	Listings   uint64 // times that the devices were listed

	FirmwareCommands uint64
	Registrations    uint64 // of memory regions
	AddressHandles   uint64 // created
	Modifications    uint64 // of queue pairs
	Arms             uint64 // requests for a completion event; a repeat of the last one may not count

	// Doorbells counts the send doorbells seen. The device polls for them, so
	// stores that follow each other within microseconds count once.
	Doorbells uint64

	WorkRequests   uint64 // send queue entries carried out, failed or flushed
	InlineRequests uint64 // those of them that held their payload
	Bytes          uint64 // payload delivered

	SignalledCompletions uint64 // successful, for send queue entries
	ReceiveCompletions   uint64 // successful
	FlushedCompletions   uint64
	ErrorCompletions     uint64 // failed, other than flushed
	CompletionEvents     uint64 // armed CQs that fired

	RNR      uint64 // attempts that found no receive posted
	Timeouts uint64 // attempts that nobody acknowledged
	Dropped  uint64 // unreliable messages that a queue pair did not take
	Overruns uint64 // CQs that overflowed

	Live  Live
	Cards [MaxCards]CardCounters
}

// CardCounters are the counts of one card.
type CardCounters struct {
	Bytes uint64            // payload of the requests that it has carried out
	QPs   int64             // that exist now
	CQs   [MaxVectors]int64 // that exist now, by completion vector
}

// Live counts what exists now. It is the zero value when nothing is open.
type Live struct {
	Contexts, PDs, MRs, CQs, QPs, SRQs, AHs int64
	CompletionChannels, CMChannels, IDs     int64
	LockedBytes                             int64
}
