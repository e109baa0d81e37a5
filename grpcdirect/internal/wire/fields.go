package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
	"google.golang.org/grpc/metadata"
)

const (
	// TimeoutSize is the size of the timeout that begins an Open frame.
	TimeoutSize = 8
	// fieldOverhead is what each metadata value counts besides its bytes, as in HTTP/2.
	fieldOverhead = 32
	// fieldsSlack is accepted beyond the limit on header size, so that the
	// status that reports a breach of the limit always fits.
	fieldsSlack = 512
)

var errTruncated = errors.New("a string runs past the end of its frame")

// Size returns what a payload with that many metadata values counts against
// the limit on header size.
func Size(payload []byte, values int) int64 { return int64(len(payload)) + fieldOverhead*int64(values) }

// A Call is the payload of an Open frame, after the timeout.
type Call struct {
	Method, Authority, UserAgent, Subtype string
	Metadata                              metadata.MD
}

// Append appends the call to b, and returns the number of metadata values too.
func (c *Call) Append(b []byte) ([]byte, int) {
	b = appendString(appendString(appendString(appendString(b, c.Method), c.Authority), c.UserAgent), c.Subtype)
	return AppendMetadata(b, c.Metadata)
}

// PeekMethod returns the method of an encoded call without copying it, or nil.
func PeekMethod(b []byte) []byte {
	n, size := binary.Uvarint(b)
	if size <= 0 || n > uint64(len(b)-size) {
		return nil
	}
	return b[size:][:n]
}

// ParseCall decodes a call. Its strings are parts of s.
func ParseCall(s string, maxFields uint32) (c Call, err error) {
	room := int64(maxFields) - int64(len(s))
	for _, field := range []*string{&c.Method, &c.Authority, &c.UserAgent, &c.Subtype} {
		if *field, s, err = cutString(s); err != nil {
			return Call{}, err
		}
		if !httpguts.ValidHeaderFieldValue(*field) {
			return Call{}, errors.New("a call's method, authority, user agent or content subtype has a control character")
		}
	}
	c.Metadata, err = parseMetadata(s, room)
	return c, err
}

// A Status is the payload of an End frame.
type Status struct {
	Code    uint32
	Message string
	Trailer metadata.MD
}

// Append appends the status to b, and returns the number of metadata values
// too. The zero Status takes no bytes.
func (s *Status) Append(b []byte) ([]byte, int) {
	if s.Code == 0 && s.Message == "" && len(s.Trailer) == 0 {
		return b, 0
	}
	return AppendMetadata(appendString(binary.LittleEndian.AppendUint32(b, s.Code), s.Message), s.Trailer)
}

// ParseStatus decodes a status.
func ParseStatus(b []byte, maxFields uint32) (s Status, err error) {
	if len(b) == 0 {
		return s, nil
	}
	if len(b) < 4 {
		return s, errTruncated
	}
	s.Code = binary.LittleEndian.Uint32(b)
	var rest string
	if s.Message, rest, err = cutString(string(b[4:])); err == nil {
		s.Trailer, err = parseMetadata(rest, int64(maxFields)-int64(len(b)))
	}
	return s, err
}

// AppendMetadata appends md, without its reserved keys, to b. It returns the
// number of values too. Equal metadata gives equal bytes.
func AppendMetadata(b []byte, md metadata.MD) (_ []byte, values int) {
	if len(md) == 0 {
		return b, 0
	}
	keys := make([]string, 0, 16)
	for key := range md {
		if !Reserved(key) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	for _, key := range keys {
		for _, value := range md[key] {
			b = appendString(appendString(b, key), value)
			values++
		}
	}
	return b, values
}

// ParseMetadata decodes the payload of a Headers frame. It returns nil for none.
func ParseMetadata(b []byte, maxFields uint32) (metadata.MD, error) {
	return parseMetadata(string(b), int64(maxFields)-int64(len(b)))
}

// parseMetadata stops once the values' overhead is more than room allows.
func parseMetadata(s string, room int64) (md metadata.MD, err error) {
	for s != "" {
		var key, value string
		if key, s, err = cutString(s); err != nil {
			return nil, err
		}
		if value, s, err = cutString(s); err != nil {
			return nil, err
		}
		if room -= fieldOverhead; room < -fieldsSlack {
			return nil, errors.New("metadata is larger than the limit on header size")
		}
		if Reserved(key) {
			return nil, fmt.Errorf("metadata has the reserved key %.64q", key)
		}
		if err := CheckField(key, value); err != nil {
			return nil, err
		}
		if md == nil {
			md = metadata.MD{}
		}
		md[key] = append(md[key], value)
	}
	return md, nil
}

// Reserved reports whether gRPC keeps a key for itself, and so drops it from
// a program's metadata.
func Reserved(key string) bool {
	switch key {
	case "content-type", "user-agent", "te", "grpc-message-type", "grpc-encoding", "grpc-message", "grpc-status", "grpc-timeout":
		return true
	}
	return strings.HasPrefix(key, ":")
}

// CheckField returns an error for a key or value that HTTP/2 could not carry.
func CheckField(key, value string) error {
	if !httpguts.ValidHeaderFieldName(key) || strings.ToLower(key) != key {
		return fmt.Errorf("the metadata key %.64q is not a header name in lower case", key)
	}
	if !strings.HasSuffix(key, "-bin") && !httpguts.ValidHeaderFieldValue(value) {
		return fmt.Errorf("a value of the metadata key %.64q has a control character; use a key that ends in -bin", key)
	}
	return nil
}

func appendString(b []byte, s string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(s))), s...)
}

func cutString(s string) (field, rest string, err error) {
	n, size := binary.Uvarint([]byte(s[:min(len(s), binary.MaxVarintLen32)]))
	if size <= 0 || n > uint64(len(s)-size) {
		return "", "", errTruncated
	}
	return s[size:][:n], s[size:][n:], nil
}
